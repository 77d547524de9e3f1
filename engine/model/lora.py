"""LoRA adapters, as PEFT's layers inside a transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import peft
import torch
from peft.tuners import lora
from torch import Tensor, nn

from engine.config import LearnerSettings
from engine.model.loading import Model, blocks

_ADAPTER = "default"  # PEFT's name for a model's only adapter


def adapter_config(model: Model, settings: LearnerSettings) -> peft.LoraConfig:
    """Adapters on every linear layer of the model's blocks."""
    linear_layers = {
        name.rpartition(".")[2]
        for block in blocks(model)
        for name, module in block.named_modules()
        if isinstance(module, nn.Linear)
    }
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=sorted(linear_layers),
    )


def add_adapters(model: Model, config: peft.LoraConfig) -> None:
    """Freezes the model's own weights, and adds adapters that change nothing until they are trained."""
    peft.inject_adapter_in_model(config, model)
    model.eval()
    for layer in _adapted_layers(model):
        if not layer.lora_variant and not layer.lora_bias[_ADAPTER]:
            layer.forward = partial(_adapted_linear, layer)  # type: ignore[method-assign]


def adapter_parameters(model: Model) -> dict[str, nn.Parameter]:
    """The adapters' weights, by the names that they have in the model."""
    return {name: parameter for name, parameter in model.named_parameters() if ".lora_" in name}


def name_in_file(name: str) -> str:
    """What PEFT's files call the adapter weight that has this name in the model."""
    return "base_model.model." + name.replace(f".{_ADAPTER}.", ".")


@contextmanager
def adapters_off(model: Model) -> Iterator[None]:
    """Inside, the model computes as its base. PEFT's own switch would also freeze FSDP's parameters."""
    layers = _adapted_layers(model)
    for layer in layers:
        layer.set_scale(_ADAPTER, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_ADAPTER, 1)


def _adapted_layers(model: Model) -> list[lora.Linear]:
    return [module for module in model.modules() if isinstance(module, lora.Linear)]


def _adapted_linear(layer: lora.Linear, inputs: Tensor) -> Tensor:
    """PEFT's forward pass, with the update added in place: that spares three passes over the output."""
    inputs_TI = inputs.flatten(0, -2)
    narrow_TR = layer.lora_A[_ADAPTER](inputs_TI) * layer.scaling[_ADAPTER]
    outputs_TO = layer.base_layer(inputs_TI)
    outputs_TO.addmm_(narrow_TR, layer.lora_B[_ADAPTER].weight.T)
    return torch.unflatten(outputs_TO, 0, inputs.shape[:-1])
