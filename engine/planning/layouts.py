"""The ways in which a config lets the learner and the samplers share a node."""

from collections.abc import Iterator
from itertools import product
from typing import Literal

from msgspec.structs import replace

from engine.config import Config
from engine.errors import AzrError
from engine.model.shape import Shape
from engine.planning.costs import Hardware

_WIDTHS = (1, 2, 4, 8)


def with_layout(config: Config, placement: Literal["split", "turns"], ranks: int, width: int = 1) -> Config:
    """The config with this placement and these ranks. `width` is an SGLang server's tensor parallelism."""
    sampler = config.sampler
    if sampler.backend == "sglang" and not sampler.urls:
        sampler = replace(sampler, tensor_parallel=width)
    return replace(config, placement=placement, sampler=sampler, learner=replace(config.learner, ranks=ranks))


def layouts(config: Config, hardware: Hardware) -> list[Config]:
    """Each layout that the config allows, whatever memory it needs. Raises if it allows none."""
    found = []
    refusals = []
    for layout in _on_gpus(config, hardware) if hardware.gpus else [_on_cpu(config)]:
        try:
            hardware.place(layout)
        except AzrError as refusal:
            refusals.append(refusal)
        else:
            found.append(layout)
    if not found:
        raise refusals[0]
    return found


def fitting_layouts(config: Config, hardware: Hardware) -> list[Config]:
    """Those of the layouts that fit in the GPUs' memory."""
    capacity = hardware.card.memory
    return [layout for layout in layouts(config, hardware) if hardware.least_memory(layout) <= capacity]


def _on_cpu(config: Config) -> Config:
    """A CPU has no datasheet to choose by, so there `auto` is a split."""
    placement: Literal["split", "turns"] = "turns" if config.takes_turns else "split"
    return replace(
        config, placement=placement, learner=replace(config.learner, ranks=config.learner.ranks or 1)
    )


def _on_gpus(config: Config, hardware: Hardware) -> Iterator[Config]:
    gpus = hardware.gpus
    ranks = config.learner.ranks
    sampler = config.sampler
    widths = _widths(config, hardware.shape)
    if _may_take_turns(config, gpus):
        for width in widths:
            if gpus % width == 0 or sampler.tensor_parallel:
                yield with_layout(config, "turns", ranks or gpus, width)
    if config.takes_turns:
        return
    if ranks or sampler.urls or gpus == 1:
        for width in widths:
            yield with_layout(config, "split", ranks or gpus, width)
        return
    for width, count in product(widths, range(1, gpus)):
        if (gpus - count) % width == 0:  # No GPU is left over.
            yield with_layout(config, "split", count, width)
    if widths[0] >= gpus:
        yield with_layout(config, "split", 1, widths[0])  # Its refusal says why there is no split.


def _may_take_turns(config: Config, gpus: int) -> bool:
    sampler = config.sampler
    if config.placement != "auto":
        return config.takes_turns
    if config.learner.launcher or sampler.urls or sampler.sync == "broadcast":
        return False
    ranks = config.learner.ranks
    leaves_no_gpu = (ranks or 1) == gpus
    return leaves_no_gpu or not (ranks or sampler.servers)


def _widths(config: Config, shape: Shape) -> list[int]:
    """The tensor parallelisms to weigh."""
    sampler = config.sampler
    if sampler.backend == "builtin" or sampler.urls:
        return [1]
    if sampler.tensor_parallel is None:
        return [width for width in _WIDTHS if _divides(width, shape)]
    if not _divides(sampler.tensor_parallel, shape):
        raise AzrError(
            f"sampler.tensor_parallel = {sampler.tensor_parallel} does not divide this model's {shape.heads} "
            f"heads, {shape.key_heads} key heads and MLP of {shape.mlp}. Change it, or remove it."
        )
    return [sampler.tensor_parallel]


def _divides(width: int, shape: Shape) -> bool:
    """Whether SGLang can shard the model so. GPUs beyond the key heads get copies of them."""
    fewer, more = sorted((width, shape.key_heads))
    return shape.heads % width == 0 and shape.mlp % width == 0 and more % fewer == 0
