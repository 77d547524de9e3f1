"""Finds a model on disk, downloading it if need be."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from engine.errors import AzrError
from engine.messages import ModelSource
from engine.model.files import CONFIG, WEIGHT_PARTS, TensorIndex, read_adapter, read_index
from engine.model.shape import QWEN, Shape
from engine.model.survey import read_shape
from engine.support import hub

_TOKENIZER = "tokenizer.json"
_ALL_BUT_WEIGHTS = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")


def fetch(model: str, revision: str | None = None) -> Path:
    """The folder of a whole model. `model` is a path or a Hugging Face id.

    One that cannot be trained is refused before its weights are downloaded.
    """
    _refuse_adapter(model)
    folder = _fetch(model, _ALL_BUT_WEIGHTS, required=[CONFIG, _TOKENIZER], revision=revision)
    _survey(model, folder)
    return _fetch(model, [WEIGHT_PARTS], required=[WEIGHT_PARTS], revision=folder.name)


def fetch_tokenizer(model: str) -> Path:
    """A folder with the model's tokenizer. No weights are downloaded."""
    return _fetch(model, _ALL_BUT_WEIGHTS, required=[_TOKENIZER])


def fetch_shape(model: str, revision: str | None = None) -> Shape:
    """A whole model's sizes. No weights are downloaded, and for the paper's models nothing is."""
    qwen = re.fullmatch(r"Qwen/Qwen2\.5(?:-Coder)?-([\d.]+B)(?:-Instruct)?", model)
    if qwen and qwen[1] in QWEN and not Path(model).is_dir():
        return QWEN[qwen[1]]
    _refuse_adapter(model)
    return _survey(model, _fetch(model, [CONFIG], required=[CONFIG], revision=revision))


def _survey(model: str, folder: Path) -> Shape:
    return read_shape(folder, _fetch_index(model, folder), name=model)


def _fetch_index(model: str, folder: Path) -> TensorIndex:
    """The index of all of the model's tensors, from the hub unless they are all here."""
    parts = list(folder.glob(WEIGHT_PARTS))
    is_whole = any(part.name == "model.safetensors" or f"-of-{len(parts):05}." in part.name for part in parts)
    if is_whole or Path(model).expanduser().is_dir():
        return read_index(folder)
    return hub.tensor_sizes(model, revision=folder.name)


def locate(model: str) -> ModelSource:
    """Fetches a whole model or, if `model` is a folder of adapters, their base."""
    folder = Path(model).expanduser()
    adapter = read_adapter(folder)
    if adapter is None:
        return locate_whole(model)
    base = locate_whole(adapter.base, adapter.revision)
    return replace(base, adapter=str(folder.resolve()))


def locate_whole(model: str, revision: str | None = None) -> ModelSource:
    """Fetches a whole model, and says how it can be found again."""
    folder = fetch(model, revision)
    if Path(model).expanduser().is_dir():
        return ModelSource(str(folder), name=str(folder))
    return ModelSource(str(folder), name=model, revision=folder.name)


def _refuse_adapter(model: str) -> None:
    if adapter := read_adapter(Path(model).expanduser()):
        raise AzrError(
            f"{model} holds an adapter for {adapter.base}, and a whole model is needed here. "
            "`azr export` merges a run's adapters into one, and `azr train --from` starts from a run."
        )


def _fetch(model: str, wanted: Sequence[str], required: Sequence[str], revision: str | None = None) -> Path:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        try:
            folder = hub.download(model, wanted, "model", revision)
        except hub.DownloadFailed as cause:
            raise AzrError(f"model {model} is not a folder, and could not be downloaded: {cause}") from None
    for pattern in required:
        if not any(folder.glob(pattern)):
            raise AzrError(f"model {model} has no {pattern}. azr needs a Hugging Face model folder.")
    return folder.resolve()
