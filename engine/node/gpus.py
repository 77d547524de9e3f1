"""The node's GPUs, as NVML reports them."""

import os
from typing import Any

import pynvml
from msgspec import Struct

from engine.config import Config
from engine.errors import AzrError
from engine.node.cards import CARDS, Card, card_name

_AMPERE = (8, 0)  # the first compute capability with bfloat16


class Gpu(Struct):
    """One of the node's GPUs. `id` is its name in CUDA_VISIBLE_DEVICES, and `handle` is NVML's."""

    id: str
    name: str
    memory: float
    free: float  # what no other program holds
    handle: Any = None
    capability: tuple[int, int] = _AMPERE

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= _AMPERE

    @property
    def card(self) -> Card | None:
        known = card_name(self.name)
        return CARDS[known] if known else None


def usable_gpus(config: Config) -> list[Gpu]:
    """The GPUs that work under this config may take."""
    return [] if config.device == "cpu" else visible_gpus()


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA would show to this process."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and not _names(chosen):
        return []
    try:
        pynvml.nvmlInit()
        present = [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded:
        return []
    except pynvml.NVMLError as error:
        raise AzrError(f'The GPU driver does not work: {error}. Mend it, or set device = "cpu".') from None
    return [_look_up(name) for name in (_names(chosen) if chosen else present)]


def _names(chosen: str) -> list[str]:
    names = [name.strip() for name in chosen.split(",")]
    return [name for name in names if name not in ("", "-1")]


def _look_up(name: str) -> Gpu:
    try:
        if name.isdecimal():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(name)
        is_slice = name.startswith("MIG-")
        whole = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if is_slice else handle
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return Gpu(
            # SGLang's fast all-reduce takes only indices, and a slice has none.
            id=name if is_slice or name.isdecimal() else str(pynvml.nvmlDeviceGetIndex(handle)),
            name=pynvml.nvmlDeviceGetName(handle),
            memory=memory.total,
            free=memory.free,
            handle=handle,
            capability=tuple(pynvml.nvmlDeviceGetCudaComputeCapability(whole)),
        )
    except pynvml.NVMLError as error:
        raise AzrError(
            f"Cannot read GPU {name}: {error}. Set CUDA_VISIBLE_DEVICES to those that nvidia-smi lists."
        ) from None
