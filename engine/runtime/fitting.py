"""Fits a config to this machine. What the machine rules out is refused before weights are fetched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from engine.config import Config
from engine.errors import AzrError
from engine.model import memory
from engine.model.folder import fetch_shape
from engine.model.shape import Shape
from engine.node.driver import check_driver
from engine.node.gpus import Gpu, usable_gpus
from engine.node.memory_plan import MemoryPlan
from engine.node.placement import Placement, place
from engine.node.precision import settle_precision
from engine.node.snapshots import fit_in_memory, snapshots_bytes
from engine.planning.choice import settle_layout
from engine.planning.costs import Hardware
from engine.planning.hardware import this_node
from engine.planning.layouts import layouts
from engine.sampling.backend import (
    compilers,
    model_obstacle,
    settle_backend_here,
    sglang_obstacle,
    suit_backend,
)

_NOTABLE_BYTES = 1e9  # that other programs hold of a GPU


@dataclass(frozen=True, kw_only=True)
class Node:
    """The run's share of this machine."""

    gpus: list[Gpu]
    hardware: Hardware
    placement: Placement
    memory: MemoryPlan
    peak_flops: float | None  # of all the learner's GPUs, if their datasheet is known
    snapshots_in_memory: bool
    disk_bytes: int  # the most that the run's weights take up
    findings: dict[str, str]  # on a GPU's driver, and on SGLang or its compilers


def fit_to_node(config: Config) -> tuple[Config, Node]:
    """The config with its sampler, its precision and its layout settled, and what it then gets."""
    gpus = usable_gpus(config)
    findings = {"driver": check_driver(gpus)} if gpus else {}
    was_auto = config.sampler.backend == "auto"
    shape = fetch_shape(config.model)
    config = settle_precision(settle_backend_here(suit_backend(config, shape), gpus), gpus)
    if gpus and config.sampler.backend == "builtin" and was_auto:
        findings["sglang"] = f"not used: {model_obstacle(config, shape) or sglang_obstacle(config, gpus)}"
    elif gpus and config.sampler.backend == "sglang" and not config.sampler.urls:
        findings["compiler"] = " and ".join(map(str, compilers(config)))

    used = _gpus_in_use(config, shape, gpus)
    hardware = this_node(shape, gpus, memory=min((gpu.free for gpu in used), default=0))
    try:
        config = settle_layout(config, hardware)
    except AzrError as refusal:
        raise AzrError(f"{refusal}{_held_by_others(used)}") from None
    card = gpus[-1].card if gpus else None
    in_memory = fit_in_memory(config, shape)
    return config, Node(
        gpus=gpus,
        hardware=hardware,
        placement=place(config, config.learner.ranks or 1, [gpu.id for gpu in gpus], hardware.cores),
        memory=hardware.plan_memory(config),
        peak_flops=card.flops * (config.learner.ranks or 1) if card else None,
        snapshots_in_memory=in_memory,
        disk_bytes=_disk_bytes(config, shape, in_memory),
        findings=findings,
    )


def _gpus_in_use(config: Config, shape: Shape, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that any layout would put a process on. The others may hold the user's own servers."""
    hardware = this_node(shape, gpus, memory=math.inf)
    used: set[str] = set()
    for layout in layouts(config, hardware):
        placement = hardware.place(layout)
        for devices in (placement.learner, *placement.samplers):
            used.update(devices.gpus)
    return [gpu for index, gpu in enumerate(gpus) if str(index) in used]


def _held_by_others(gpus: Sequence[Gpu]) -> str:
    fullest = min(gpus, key=lambda gpu: gpu.free)
    held = fullest.memory - fullest.free
    return f" Other programs hold {held / 1e9:.0f} GB of GPU {fullest.id}." if held > _NOTABLE_BYTES else ""


def _disk_bytes(config: Config, shape: Shape, snapshots_in_memory: bool) -> int:
    """The checkpoints kept and one being written, each side of a swap of `model/`, and any snapshots."""
    checkpoints = min(config.checkpoint.keep + 1, config.steps)
    total = checkpoints * memory.checkpoint_bytes(shape, config) + 2 * memory.snapshot_bytes(shape, config)
    if not snapshots_in_memory:
        total += snapshots_bytes(config, shape)
    return total
