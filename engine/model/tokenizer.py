"""Turns prompts into token ids and samples into text, without importing torch."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import tokenizers
import trio
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.errors import AzrError

_SLOT = "@@turn@@"


class Tokenizer:
    """A model folder's tokenizer. A special token's name inside a prompt stays plain text."""

    def __init__(self, folder: Path, chat: bool | None = None) -> None:
        """`chat` says whether turns use the model's chat template. None: if it is an instruction model."""
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        settings = _read(folder / "tokenizer_config.json")
        special = _special_tokens(settings)
        self.end_ids = _configured_end_ids(folder)
        if (end := self._tokenizer.token_to_id(special.get("eos_token", ""))) is not None:
            self.end_ids.add(end)

        file = folder / "chat_template.jinja"
        template = file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template")
        if chat and not template:
            raise AzrError(f"selfplay.chat is set, but {folder} has no chat template. Remove the key.")
        self.chat = False
        if template and chat is not False:
            head, _, self._tail = _render(template, special).partition(_SLOT)
            self._head_ids = self._ids(head, framed=False)
            self._tail_ids = self._ids(self._tail, framed=False)
            # Base models may ship a template too, but they do not end a turn with the token they stop at.
            self.chat = chat or not self.end_ids.isdisjoint(self._tail_ids)
        self._tokenizer.encode_special_tokens = True

    async def encode(self, text: str, opening: str | None = None) -> list[int]:
        """Plain `text` or, given the `opening` of a reply, a user's turn in the chat template."""
        return await trio.to_thread.run_sync(self.encode_now, text, opening)

    def encode_now(self, text: str, opening: str | None = None) -> list[int]:
        """As `encode`, but it blocks."""
        if opening is None:
            return self._ids(text, framed=True)
        already_opened = self._tail.rstrip().endswith(opening)
        reply = [] if already_opened else self._ids(opening, framed=False)
        return self._head_ids + self._ids(text, framed=False) + self._tail_ids + reply

    def decode(self, ids: Sequence[int]) -> str:
        """A sample's text, without special tokens."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def spell_out(self, prompts: Sequence[Sequence[int]]) -> list[str]:
        """Each prompt exactly as the model gets it, special tokens included."""
        return list(self._tokenizer.decode_batch(prompts, skip_special_tokens=False))

    def _ids(self, text: str, framed: bool) -> list[int]:
        """With `framed`, the tokenizer adds what it puts around any text, such as a start token."""
        # The batch call is the one that releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=framed)
        return list(encoding.ids)


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The text of each special token, by a name such as `eos_token`."""
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, dict | str)
    }


def _configured_end_ids(folder: Path) -> set[int]:
    end_ids = set()
    for name in ("config.json", "generation_config.json"):
        named = _read(folder / name).get("eos_token_id")
        if isinstance(named, list):
            end_ids.update(named)
        elif named is not None:
            end_ids.add(named)
    return end_ids


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _render(template: str, special: dict[str, str]) -> str:
    """The chat template around one user's turn, whose place `_SLOT` marks."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return jinja.from_string(template).render(
        messages=[{"role": "user", "content": _SLOT}],
        add_generation_prompt=True,
        strftime_now=datetime.now().strftime,
        tools=None,
        **special,
    )
