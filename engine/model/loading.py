"""Loads a transformers model, and refuses one that would not be what its files hold."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn

from engine.config import Precision
from engine.errors import AzrError
from engine.model.files import TensorIndex
from engine.model.structure import PACKED_ATTENTION, Model, blocks_name, keep_only_text, text_config
from engine.model.trial import packs_exactly


def pick_device() -> torch.device:
    """The GPU that this process was given, if any."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        return torch.device("cuda", torch.cuda.current_device())
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        raise AzrError(
            f"torch {torch.__version__} cannot use this node's GPUs. Install a build that suits the driver, "
            'or set device = "cpu".'
        )
    return torch.device("cpu")


def limit_memory(device: torch.device, limit: float) -> None:
    """Holds this process to `limit` bytes of tensors on a GPU, so that it cannot take another's share."""
    if device.type == "cuda":
        _, total = torch.cuda.mem_get_info(device)
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)


def torch_dtype(precision: Precision) -> torch.dtype:
    return torch.float32 if precision == "float32" else torch.bfloat16


def load_model(folder: str, dtype: torch.dtype | str) -> Model:
    """The text part of a model, on the packed path if that is right for it."""
    return _on_its_path(_load(Path(folder), folder, dtype=dtype))


def load_to_train(folder: str, precision: Precision) -> Model:
    """The model with weights as exact as its files, and constants as exact as a sampler's."""
    return load_model(folder, torch.float32 if precision == "float32" else "auto")


def load_skeleton(folder: Path, index: TensorIndex) -> Model:
    """As `load_model` would give it, but with no data. With no `index`, its tensors are not checked."""
    if not index:
        with torch.device("meta"):
            model: Model = transformers.AutoModelForCausalLM.from_config(_read_config(folder))
        keep_only_text(model)
        return _on_its_path(model)
    tensors = {name: torch.empty(sizes, device="meta") for name, sizes in index.items()}
    model = _load(folder, None, state_dict=tensors, device_map="meta", dtype=torch.bfloat16)
    model.tie_weights()  # With no data it cannot tell that a stored head is a copy.
    return _on_its_path(model)


def _load(folder: Path, source: str | None, **options: Any) -> Model:
    transformers.logging.disable_progress_bar()
    config = _read_config(folder)
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    loaded: tuple[Model, dict[str, Any]] = model_class.from_pretrained(
        source,
        config=config,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_kernels=False,  # or it downloads code from the hub, and runs that in place of the model's own
        **options,
    )
    model, found = loaded
    keep_only_text(model)
    _require_own_weights(model, found)
    return model


def _read_config(folder: Path) -> Any:
    settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    model_type = settings.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise AzrError(
            f"transformers {transformers.__version__} does not know its model_type, {model_type!r}, and azr "
            "runs no code from a model's folder. Upgrade transformers, or choose another model."
        )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise AzrError(
            f"transformers has no causal language model of its type, {model_type}. Choose another."
        )
    if any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config())):
        raise AzrError("it is quantized, which azr can neither train nor match. Use the unquantized model.")
    return config


def _require_own_weights(model: Model, found: Mapping[str, Any]) -> None:
    """Raises unless the files filled the model. transformers would make up the rest at random."""
    used = model.state_dict().keys()
    faults = {
        "lack {}": sorted(used & found["missing_keys"]),
        "have {} in another shape than config.json says": sorted(
            name for name, *_ in found["mismatched_keys"] if name in used
        ),
        "have {}, for which config.json leaves no place": sorted(
            name for name in found["unexpected_keys"] if name.startswith(f"{blocks_name(model)}.")
        ),
    }
    for fault, names in faults.items():
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise AzrError(
                f"its weights {fault.format(names[0] + more)}. Use a whole causal language model, as "
                "save_pretrained writes it."
            )


def _on_its_path(model: Model) -> Model:
    if packs_exactly(text_config(model)):
        model.get_decoder().set_attn_implementation(PACKED_ATTENTION)
    model.eval()  # no dropout: the learner must see the policy that was sampled
    return model


@contextmanager
def open_weights(folder: Path, pattern: str) -> Iterator[dict[str, Any]]:
    """Yields the tensors in a folder's files, by name. Each is read once it is indexed."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob(pattern))]
        yield {name: file.get_slice(name) for file in files for name in file.offset_keys()}


@torch.no_grad()
def copy_weights(folder: Path, pattern: str, parameters: Mapping[str, nn.Parameter]) -> None:
    """Fills each parameter from the tensor of its name. Raises unless the files hold just those names."""
    with open_weights(folder, pattern) as tensors:
        if odd := sorted(parameters.keys() ^ tensors.keys()):
            raise AzrError(f"The weights in {folder} are not this model's: only one side has {odd[0]}.")
        for name, parameter in parameters.items():
            parameter.copy_(tensors[name][...])
