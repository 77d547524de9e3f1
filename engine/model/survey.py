"""Asks transformers about a model's files. A child does that, since the engine must not import torch.

Each answer is kept in the hub's cache of assets, under a digest of all that it depends on.
"""

import importlib.metadata
import os
import subprocess
import sys
from contextlib import suppress
from datetime import date
from pathlib import Path

import msgspec
import xxhash
lazy from huggingface_hub.constants import HF_ASSETS_CACHE

from engine.errors import AzrError, last_words
from engine.model.files import CONFIG, TensorIndex, read_index
from engine.model.shape import Shape

_PATIENCE_SECONDS = 600
_TEMPLATE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.*")


class ShapeQuestion(msgspec.Struct, tag=True):
    """What are this model's sizes, and can it be trained? An empty `index` is not checked."""

    index: TensorIndex


class TurnQuestion(msgspec.Struct, tag=True):
    """What does its chat template put around a question?"""


class ChatTurn(msgspec.Struct, tag=True):
    """The text before a question, between it and the reply, and after the reply."""

    head: str
    tail: str
    after_reply: str


class SurveyAnswer(msgspec.Struct):
    """The answer to one of the questions, or why there is none."""

    shape: Shape | None = None
    turn: ChatTurn | None = None
    refusal: str | None = None


def read_shape(folder: Path, index: TensorIndex | None = None, name: str | None = None) -> Shape:
    """A model's sizes. Raises if it cannot be trained. By default the index is that of the folder's files."""
    question = ShapeQuestion(read_index(folder) if index is None else index)
    answer = _ask(folder, question, (folder / CONFIG).read_bytes())
    if answer.shape is None:
        raise AzrError(f"Cannot use the model {name or folder}: {answer.refusal}")
    return answer.shape


def read_turn(folder: Path) -> ChatTurn | None:
    """What a model's chat template puts around a question. None: it has no template."""
    files = sorted(file for pattern in _TEMPLATE_FILES for file in folder.glob(pattern))
    contents = b"".join(file.name.encode() + file.read_bytes() for file in files)
    if b"chat_template" not in contents:
        return None
    if b"strftime_now" in contents:
        contents += date.today().isoformat().encode()
    answer = _ask(folder, TurnQuestion(), contents)
    if answer.refusal:
        raise AzrError(
            f"Cannot use the chat template in {folder}: {answer.refusal} To do without it, set "
            "selfplay.chat = false."
        )
    return answer.turn


def _ask(folder: Path, question: ShapeQuestion | TurnQuestion, contents: bytes) -> SurveyAnswer:
    """`contents` is what the child reads of the folder."""
    asked = msgspec.json.encode(question, order="sorted")
    kept = Path(HF_ASSETS_CACHE, "azr", _digest(asked, contents))
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(kept.read_bytes(), type=SurveyAnswer)
    reply = _run_child(folder, asked)
    answer = msgspec.json.decode(reply, type=SurveyAnswer)
    if not answer.refusal:  # Installing a package may end one.
        with suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_bytes(reply)
    return answer


def _digest(asked: bytes, contents: bytes) -> str:
    digest = xxhash.xxh3_128(asked + contents)
    for library in ("torch", "transformers"):
        digest.update(importlib.metadata.version(library).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _run_child(folder: Path, asked: bytes) -> bytes:
    command = [sys.executable, "-P", "-m", "engine.model.surveyor", str(folder)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    try:
        child = subprocess.run(command, input=asked, capture_output=True, env=env, timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        raise AzrError(f"transformers took over {_PATIENCE_SECONDS} s to read {folder}.") from None
    if child.returncode:
        cause = last_words(child.stderr.decode(errors="replace"), child.returncode)
        raise AzrError(f"transformers could not read {folder}: {cause}")
    return child.stdout
