"""The node's GPUs, as NVML reports them, and their makers' figures."""

import os
from typing import Any

import pynvml
from msgspec import Struct

from engine.config import Config

_AMPERE = 8  # the first compute capability with bfloat16


class Card(Struct, frozen=True):
    """A GPU's datasheet: memory in bytes, dense bf16 FLOP/s, and memory bandwidth in bytes a second."""

    memory: float
    flops: float
    bandwidth: float


# A card's name is matched against these in order.
CARDS = {
    "H200": Card(141e9, 989e12, 4.8e12),
    "H100 PCIe": Card(80e9, 756e12, 2.0e12),
    "H100": Card(80e9, 989e12, 3.35e12),
    "A100": Card(80e9, 312e12, 2.04e12),
    "A800": Card(80e9, 312e12, 2.04e12),
}


class Gpu(Struct):
    """One of the node's GPUs. `id` is what CUDA_VISIBLE_DEVICES calls it, and `handle` is NVML's."""

    id: str
    name: str
    memory: int
    handle: Any
    has_bfloat16: bool = True

    @property
    def card(self) -> Card | None:
        return next((card for name, card in CARDS.items() if name in self.name), None)


def usable_gpus(config: Config) -> list[Gpu]:
    """The GPUs that work under this config may take."""
    return [] if config.device == "cpu" else visible_gpus()


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA would show to this process."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    present = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
    named = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", present).split(",")]
    return [_look_up(name) for name in named if name not in ("", "-1")]


def _look_up(name: str) -> Gpu:
    if name.isdecimal():
        handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
    else:
        handle = pynvml.nvmlDeviceGetHandleByUUID(name)
    generation, _ = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Gpu(
        id=name,
        name=pynvml.nvmlDeviceGetName(handle),
        memory=pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        handle=handle,
        has_bfloat16=generation >= _AMPERE,
    )
