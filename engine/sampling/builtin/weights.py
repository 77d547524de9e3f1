"""Keeps the sampler's weights in the layout that multiplies fastest, and replaces them."""

from functools import partial
from pathlib import Path

import peft
import torch
from torch import Tensor, nn

from engine.messages import Weights
from engine.model import lora
from engine.model.files import WEIGHT_PARTS
from engine.model.loading import copy_weights
from engine.model.structure import Model

# In fp32, oneDNN's layout is a twentieth to a third faster for so many rows, and slower for others.
_FLOAT32_ROWS = range(3, 48)
_MOST_FLOAT32_PARAMETERS = 500e6  # For a larger model, that is not worth a second copy's memory.


def prepack(model: Model) -> None:
    """On a CPU, keeps a copy of each linear layer in oneDNN's layout, which it would make for every call."""
    if not _gains_from_packing(model):
        return
    for module in model.modules():
        if type(module) is nn.Linear:
            packed = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), None)
            module.forward = partial(_linear, packed, module.weight, module.bias)  # type: ignore[method-assign]


def _gains_from_packing(model: Model) -> bool:
    if model.device.type != "cpu":
        return False
    if model.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    on_x86 = torch.backends.mkl.is_available()
    return on_x86 and model.num_parameters() <= _MOST_FLOAT32_PARAMETERS


def _linear(packed: Tensor, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if x.dtype == torch.float32 and x.shape[:-1].numel() not in _FLOAT32_ROWS:
        return nn.functional.linear(x, weight, bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
    return output


def load_weights(model: Model, weights: Weights) -> None:
    """Replaces every parameter, or else every adapter. Adapters stay apart from the base."""
    folder = Path(weights.folder)
    if not weights.adapter:
        copy_weights(folder, WEIGHT_PARTS, dict(model.named_parameters()))
        prepack(model)
        return
    if not lora.adapter_parameters(model):
        lora.add_adapters(model, peft.LoraConfig.from_pretrained(str(folder)))
    lora.load_adapters(model, folder)
