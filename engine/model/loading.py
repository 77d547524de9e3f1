"""Loads a transformers model whose attention is supplied with each call.

The learner and the built-in sampler both run the model's own code on one flat row of tokens. All that they
change is which keys a query sees. Shapes are in the names: T tokens, H query heads, K key heads, D the head
size, E the hidden size, V the vocabulary.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from engine.config import Precision
from engine.errors import AzrError

# (layer, query_THD, key_TKD, value_TKD, scale) -> output_THD
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]
Model = transformers.PreTrainedModel

_LOGIT_TRANSFORMS = ("attn_logit_softcapping", "final_logit_softcapping", "logit_scale", "logits_scaling")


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


def load_model(folder: str, dtype: torch.dtype | str, longest: int) -> Model:
    """Loads a model. Refuses one whose logits here would not be transformers', on up to `longest` tokens."""
    transformers.logging.disable_progress_bar()
    model: Model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    config = model.config
    layer_types = set(getattr(config, "layer_types", None) or ())
    window = getattr(config, "sliding_window", None) or longest
    full_attention = layer_types <= {"full_attention", "sliding_attention"} and window >= longest
    plain_logits = all(getattr(config, name, None) in (None, 1) for name in _LOGIT_TRANSFORMS)
    head_bias = getattr(model.get_output_embeddings(), "bias", None)
    if not (model._supports_attention_backend and full_attention and plain_logits and head_bias is None):
        raise AzrError(
            f"azr cannot train this {config.model_type} model: it needs full attention in every layer and "
            "logits with no bias, cap or scale, as in Llama, Qwen2 and Qwen3."
        )
    model.set_attn_implementation("azr")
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


def blocks(model: Model) -> list[nn.Module]:
    """The model's transformer layers."""
    names = model._no_split_modules or ()
    return [module for module in model.modules() if type(module).__name__ in names]


def hidden_states(model: Model, tokens_T: Tensor, positions_T: Tensor, attend: Attend) -> Tensor:
    """Runs the model, all but its head."""
    output = model.base_model(tokens_T[None], position_ids=positions_T[None], use_cache=False, attend=attend)
    hidden_TE: Tensor = output.last_hidden_state[0]
    return hidden_TE


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """Passes transformers' call of attention on to `attend`, without the batch dimension."""
    query_THD, key_TKD, value_TKD = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    output_THD = attend(layer.layer_idx, query_THD, key_TKD, value_TKD, options.get("scaling"))
    return output_THD[None], None


transformers.AttentionInterface.register("azr", _attention)
