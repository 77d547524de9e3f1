"""The files of a Hugging Face model folder, and of a PEFT adapter folder."""

import json
import shutil
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from engine.config import Precision
from engine.errors import AzrError

WEIGHTS = "model.safetensors"
WEIGHT_PARTS = "model*.safetensors"  # A published version is in a file for each rank that wrote some.
CONFIG = "config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
# A version of the policy consists of one of each.
POLICY_SETTINGS = (CONFIG, ADAPTER_CONFIG)
POLICY_WEIGHTS = (WEIGHTS, ADAPTER_WEIGHTS)
_TOKENIZER_FILES = (
    "*token*",
    "*processor_config.json",
    "generation_config.json",
    "*.jinja",
    "vocab.json",
    "merges.txt",
)
ORIGINAL = "original.json"  # in a checkpoint of a whole model

# The sizes of each tensor in a model's files, by name.
TensorIndex = dict[str, list[int]]


class OriginalModel(msgspec.Struct):
    """What an export must know of the model that a run started from. Format 1 records none of it."""

    tensors: TensorIndex = {}
    revision: str | None = None


class AdapterInfo(msgspec.Struct):
    """What an adapter folder says of itself. `base` is a model's id or folder."""

    base: str = msgspec.field(name="base_model_name_or_path")
    rank: int = msgspec.field(name="r")
    alpha: float = msgspec.field(name="lora_alpha")
    revision: str | None = None


def read_adapter(folder: Path) -> AdapterInfo | None:
    """None: the folder holds no adapter."""
    file = folder / ADAPTER_CONFIG
    if not file.is_file():
        return None
    try:
        return msgspec.json.decode(file.read_bytes(), type=AdapterInfo)
    except msgspec.DecodeError as error:
        raise AzrError(f"{file} does not describe a LoRA adapter: {error}") from None


def read_index(folder: Path) -> TensorIndex:
    """Reads only the files' headers."""
    index: TensorIndex = {}
    for path in folder.glob(WEIGHT_PARTS):
        try:
            with safe_open(path, "numpy") as file:
                index |= {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        except SafetensorError as error:
            raise AzrError(f"{path} is damaged or incomplete: {error}. Copy or download it again.") from None
    return index


def holds_float32(folder: Path) -> bool:
    """Whether the folder's matrices are stored in float32, so that bfloat16 would round them."""
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            tensors = [file.get_slice(name) for name in file.offset_keys()]
            if any(tensor.get_dtype() == "F32" and len(tensor.get_shape()) == 2 for tensor in tensors):
                return True
    return False


def model_config(source: Path, dtype: Precision) -> dict[str, Any]:
    """The config.json of `source`, for a copy of it whose weights are in `dtype`."""
    settings = json.loads((source / CONFIG).read_bytes())
    for part in (settings, settings.get("text_config", {})):
        part.pop("torch_dtype", None)
        part["dtype"] = dtype
    return dict(settings)


def write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, default=sorted))  # PEFT keeps names in sets.


def copy_tokenizer(source: Path, target: Path) -> None:
    """Copies the tokenizer, with its chat template and the settings for generation."""
    target.mkdir(parents=True, exist_ok=True)
    for pattern in _TOKENIZER_FILES:
        for file in source.glob(pattern):
            if file.is_file():
                shutil.copyfile(file, target / file.name)
