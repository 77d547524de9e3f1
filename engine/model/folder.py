"""Finds the starting model on disk, downloading it if need be."""

import sys
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils.tqdm import disable_progress_bars

from engine.errors import AzrError
from engine.model.files import read_adapter
from engine.model.shape import Shape

_FILES = ["*.json", "*.jinja", "model*.safetensors", "merges.txt", "tokenizer.model"]


def fetch(model: str) -> Path:
    """The folder of `model`, which is a path or a Hugging Face id."""
    if adapter := read_adapter(Path(model).expanduser()):
        raise AzrError(
            f"{model} holds an adapter for {adapter.base}, and a whole model is needed here. "
            "`azr export` merges a run's adapters into one."
        )
    return _fetch(model, _FILES, ("config.json", "tokenizer.json", "*.safetensors"))


def fetch_shape(model: str) -> Shape:
    """Downloads no weights."""
    return Shape.read(_fetch(model, ["config.json"], ["config.json"]))


def _fetch(model: str, wanted: list[str], required: Sequence[str]) -> Path:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if not sys.stderr.isatty():
            disable_progress_bars()
        try:
            folder = Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))
        except Exception as error:  # the hub's errors have no common base
            cause = str(error).strip().partition("\n")[0]
            raise AzrError(f"model {model} is not a folder, and could not be downloaded: {cause}") from None
        if sys.stderr.isatty():
            print(file=sys.stderr)  # The hub's last progress bar leaves its line open.
    for pattern in required:
        if not any(folder.glob(pattern)):
            raise AzrError(f"model {model} has no {pattern}. azr needs a Hugging Face model folder.")
    return folder.resolve()


def check_context(shape: Shape, longest: int) -> None:
    if longest > shape.context:
        raise AzrError(
            f"selfplay.max_prompt_tokens and selfplay.max_response_tokens add up to {longest}, but the "
            f"model's context is {shape.context} tokens. Lower them."
        )
