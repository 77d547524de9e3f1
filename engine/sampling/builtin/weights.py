"""Keeps the sampler's weights in the layout that multiplies fastest, and replaces them."""

from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from engine.errors import AzrError
from engine.model import Model


def prepack(model: Model) -> None:
    """On a CPU in bf16, lays out linear layers for oneDNN now. It would otherwise do so on every call."""
    if model.device.type != "cpu" or model.dtype != torch.bfloat16:
        return
    for module in model.modules():
        if type(module) is nn.Linear:
            packed = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), None)
            module.forward = partial(_packed_linear, packed, module.bias)  # type: ignore[method-assign]


def _packed_linear(packed: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
    return output


@torch.no_grad()
def load_weights(model: Model, folder: str) -> None:
    """Replaces every parameter, or raises."""
    parameters = dict(model.named_parameters())
    with safe_open(Path(folder) / "model.safetensors", "pt") as file:
        if odd := sorted(parameters.keys() ^ set(file.keys())):
            raise AzrError(f"The weights in {folder} are not this model's: only one side has {odd[0]}.")
        for name, parameter in parameters.items():
            parameter.copy_(file.get_tensor(name))
    prepack(model)
