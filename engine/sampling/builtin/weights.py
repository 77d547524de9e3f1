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


def prepack(model: Model) -> None:
    """On a CPU in bf16, lays out linear layers for oneDNN now. It would otherwise do so on every call."""
    if model.device.type != "cpu" or model.dtype != torch.bfloat16:
        return
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    for module in model.modules():
        if type(module) is nn.Linear:
            packed = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), None)
            module.forward = partial(_packed_linear, packed, module.bias)  # type: ignore[method-assign]


def _packed_linear(packed: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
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
