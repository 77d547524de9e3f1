"""LoRA adapters, as PEFT's layers inside a transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import peft
import torch
from peft.tuners import lora
from torch import Tensor, nn

from engine.config import LearnerSettings
from engine.model.files import ADAPTER_WEIGHTS
from engine.model.loading import copy_weights
from engine.model.structure import Model, blocks

_ADAPTER = "default"  # PEFT's name for a model's only adapter


class _AdaptedLinear(lora.Linear):
    """PEFT's layer, with the update added in place: that spares three passes over the output."""

    def forward(self, x: Tensor, *_: object, **__: object) -> Tensor:
        inputs_TI = x.flatten(0, -2)
        narrow_TR = self.lora_A[_ADAPTER](inputs_TI) * self.scaling[_ADAPTER]
        outputs_TO = self.base_layer(inputs_TI)
        outputs_TO.addmm_(narrow_TR, self.lora_B[_ADAPTER].weight.T)
        return torch.unflatten(outputs_TO, 0, x.shape[:-1])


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
            layer.__class__ = _AdaptedLinear  # A class, since torch.compile compiles each partial anew.


def adapter_parameters(model: Model) -> dict[str, nn.Parameter]:
    """The adapters' weights, by the names that they have in the model."""
    return {name: parameter for name, parameter in model.named_parameters() if ".lora_" in name}


def load_adapters(model: Model, folder: Path) -> None:
    """Fills the model's adapters from a PEFT folder."""
    by_name_in_file = {name_in_file(name): weight for name, weight in adapter_parameters(model).items()}
    copy_weights(folder, ADAPTER_WEIGHTS, by_name_in_file)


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
