"""Turns prompts into token ids and samples into text, without importing torch."""

import json
from collections.abc import Sequence
from copy import copy
from functools import cache, partial
from pathlib import Path
from typing import Any

import tokenizers
import trio

from engine.errors import AzrError
from engine.model.survey import read_turn

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """A model folder's tokenizer. A special token's name inside a prompt stays plain text."""

    def __init__(self, folder: Path, chat: bool | None = None) -> None:
        """`chat` says whether turns use the model's chat template. None: if it is an instruction model."""
        self._tokenizer = _open(folder / "tokenizer.json")
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.end_ids = _configured_end_ids(folder)
        if (end := self._tokenizer.token_to_id(_eos_token(folder))) is not None:
            self.end_ids.add(end)

        turn = read_turn(folder) if chat is not False else None
        if chat and not turn:
            raise AzrError(f"selfplay.chat is set, but {folder} has no chat template. Remove the key.")
        self.chat = False
        if turn:
            self._head = turn.head
            self._tail = turn.tail
            self._head_ids = self._ids(turn.head, framed=False)
            self._tail_ids = self._ids(turn.tail, framed=False)
            # Base models may ship a template too, but they end no turn with a token that they stop at.
            ends_of_turns = self._tail_ids + self._ids(turn.after_reply, framed=False)
            self.chat = chat or not self.end_ids.isdisjoint(ends_of_turns)
        self._special_names = _special_names(self._tokenizer)
        # This one goes on reading the template's special tokens as such.
        self._for_turns = copy(self._tokenizer) if self.chat else None
        self._tokenizer.encode_special_tokens = True
        self._token_text = cache(lambda token: self.decode([token]))

    async def encode(self, text: str, opening: str | None = None) -> list[int]:
        """Plain `text` or, given the `opening` of a reply, a user's turn in the chat template."""
        return await trio.to_thread.run_sync(self.encode_now, text, opening)

    def encode_now(self, text: str, opening: str | None = None) -> list[int]:
        """As `encode`, but it blocks."""
        if opening is None:
            return self._ids(text, framed=True)
        if self._tail.rstrip().endswith(opening):
            opening = ""
        if self._for_turns and not any(name in text for name in self._special_names):
            # In one piece, since some tokenizers join a space to what follows it, or put one before any text.
            turn = self._head + text + self._tail + opening
            [encoding] = self._for_turns.encode_batch_fast([turn], add_special_tokens=False)
            return list(encoding.ids)
        reply = self._ids(opening, framed=False)
        return self._head_ids + self._ids(text, framed=False) + self._tail_ids + reply

    async def decode_all(self, samples: Sequence[Sequence[int]]) -> list[str]:
        """Each sample's text, without special tokens other than the think and answer tags."""
        if isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel):
            # Such tokens read the same alone as together, unless they split a character.
            # Joining their texts takes a third of the library's time.
            texts = ["".join(map(self._token_text, tokens)) for tokens in samples]
            if not any(_PART_OF_A_CHARACTER in text for text in texts):
                return texts
        decode = partial(self._tokenizer.decode_batch, samples, skip_special_tokens=True)
        return list(await trio.to_thread.run_sync(decode))

    def decode(self, ids: Sequence[int]) -> str:
        """As `decode_all`, for one sample, but it blocks."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def spell_out(self, prompts: Sequence[Sequence[int]]) -> list[str]:
        """Each prompt exactly as the model gets it, special tokens included."""
        return list(self._tokenizer.decode_batch(prompts, skip_special_tokens=False))

    def _ids(self, text: str, framed: bool) -> list[int]:
        """With `framed`, the tokenizer adds what it puts around any text, such as a start token."""
        # The batch call is the one that releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=framed)
        return list(encoding.ids)


def _open(file: Path) -> tokenizers.Tokenizer:
    """The tokenizer in a file. Tags that it has as special tokens become ordinary ones, with the same ids."""
    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    if set(_TAGS).isdisjoint(_special_names(tokenizer)):
        return tokenizer
    settings = _read(file)
    for token in settings["added_tokens"]:
        if token["content"] in _TAGS:
            token["special"] = False
    return tokenizers.Tokenizer.from_str(json.dumps(settings))


def _special_names(tokenizer: tokenizers.Tokenizer) -> list[str]:
    return [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]


def _eos_token(folder: Path) -> str:
    token = _read(folder / "tokenizer_config.json").get("eos_token") or ""
    return str(token["content"] if isinstance(token, dict) else token)


def _configured_end_ids(folder: Path) -> set[int]:
    end_ids = set()
    config = _read(folder / "config.json")
    for settings in (config, config.get("text_config", {}), _read(folder / "generation_config.json")):
        named = settings.get("eos_token_id")
        if isinstance(named, list):
            end_ids.update(named)
        elif named is not None:
            end_ids.add(named)
    return end_ids


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
