"""Shares each GPU's memory out, between a learner rank and a sampler if it holds both.

Nothing is offloaded, so each side is held to its share: a rank and the built-in sampler by torch's limit for
a process, and SGLang by the sizes of its cache, its graphs and its prefills.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from engine.config import Config
from engine.messages import RankBudget, SamplerBudget
from engine.model.memory import rank_bytes
from engine.model.shape import Shape
from engine.node.placement import Placement
from engine.node.sampler_memory import SamplerMemory, bucket_bytes, cpu_budget

_CONTEXT_BYTES = 0.6e9  # that CUDA takes for each process, outside its tensors
_GROUP_BYTES = 1e9  # that NCCL takes for a process with peers
_FRAGMENTATION = 0.04  # of a rank's tensors


class _Sizes(NamedTuple):
    """How much each side works on at once. More is faster, and takes memory from the cache."""

    chunk_logits: int
    prefill_tokens: int


_SIZES = (_Sizes(1 << 28, 8192), _Sizes(1 << 27, 4096), _Sizes(1 << 26, 2048), _Sizes(1 << 25, 1024))


@dataclass
class MemoryPlan:
    """Each side's budget, and the bytes by part that it takes of one GPU. A CPU's has no parts."""

    rank: RankBudget
    sampler: SamplerBudget
    rank_parts: dict[str, float]
    sampler_parts: dict[str, float]


class GpuMemory:
    """The memory of a run on GPUs. With no ranks, as in an evaluation, there are only samplers."""

    def __init__(self, config: Config, shape: Shape, placement: Placement) -> None:
        self._config = config
        self._shape = shape
        self._placement = placement
        self._sampler = SamplerMemory(config, shape, samplers=len(config.sampler.urls or placement.samplers))
        self._sampler_context = _context_bytes(peers=(config.sampler.tensor_parallel or 1) > 1)
        self._shared = config.takes_turns and bool(placement.samplers)

    def least(self) -> float:
        """The smallest GPU on which the run fits, in bytes."""
        sizes = _SIZES[-1]
        rank = self._rank_total(_sharded(sizes))
        sampler = self._sampler_context + self._sampler.least(sizes.prefill_tokens)
        if not self._placement.samplers:
            return rank
        return rank + sampler if self._shared else max(rank, sampler)

    def plan(self, capacity: float) -> MemoryPlan:
        """The fastest use of GPUs of `capacity` bytes, which must be at least `least()`."""
        rank = self._rank_budget(capacity)
        room = capacity - self._sampler_context - (self._rank_total(rank) if self._shared else 0)
        prefill = next(
            sizes.prefill_tokens
            for sizes in _SIZES
            if self._sampler.decent(sizes.prefill_tokens) <= room or sizes is _SIZES[-1]
        )
        sampler = self._sampler.budget(room, prefill)
        sampler_parts = self._sampler.parts(sampler) | {"CUDA": self._sampler_context}

        rank_parts = self._rank_parts(rank)
        limit = capacity - rank_parts.get("CUDA", 0) - rank_parts.get("weight senders", 0)
        if self._shared:
            limit -= sum(sampler_parts.values())
        return MemoryPlan(replace(rank, limit=limit), sampler, rank_parts, sampler_parts)

    def _rank_budget(self, capacity: float) -> RankBudget:
        """The fastest budget that fits. On a shared GPU it must not starve the sampler either."""
        largest = _SIZES[0]
        for whole_gradients in (True, False):
            budget = replace(_sharded(largest), whole_weights=True, whole_gradients=whole_gradients)
            if self._fits(budget, self._sampler.ample(largest.prefill_tokens), capacity):
                return budget
        for sizes in _SIZES:
            if self._fits(_sharded(sizes), self._sampler.decent(sizes.prefill_tokens), capacity):
                break
        return _sharded(sizes)

    def _fits(self, rank: RankBudget, sampler_bytes: float, capacity: float) -> bool:
        neighbour = self._sampler_context + sampler_bytes if self._shared else 0
        return self._rank_total(rank) + neighbour <= capacity

    def _rank_total(self, budget: RankBudget) -> float:
        return sum(self._rank_parts(budget).values())

    def _rank_parts(self, budget: RankBudget) -> dict[str, float]:
        config = self._config
        local_ranks = len(self._placement.learner.gpus)
        if not local_ranks:
            return {}
        ranks = config.learner.ranks or 1
        parts = rank_bytes(self._shape, config, ranks, budget)
        parts["slack"] = _FRAGMENTATION * sum(parts.values())
        parts["CUDA"] = _context_bytes(peers=ranks > 1)
        if config.sampler.sync == "broadcast":
            senders = math.ceil(self._sampler.samplers / local_ranks)
            parts["weight senders"] = senders * (
                _context_bytes(peers=True) + bucket_bytes(self._shape, config)
            )
        return parts


def cpu_plan(config: Config, shape: Shape) -> MemoryPlan:
    """The sizes that suit a CPU, whose memory is not shared out."""
    return MemoryPlan(RankBudget(), cpu_budget(config, shape), rank_parts={}, sampler_parts={})


def _sharded(sizes: _Sizes) -> RankBudget:
    return RankBudget(chunk_logits=sizes.chunk_logits, whole_weights=False, whole_gradients=False)


def _context_bytes(peers: bool) -> float:
    return _CONTEXT_BYTES + (_GROUP_BYTES if peers else 0)
