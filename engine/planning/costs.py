"""The time that each piece of a simulated run's work takes."""

import math
from typing import Self

from msgspec import Struct

from engine.config import Config
from engine.messages import RankBudget, SamplerBudget
from engine.model.memory import model_bytes, snapshot_bytes
from engine.model.shape import Shape
from engine.node.cards import Card
from engine.node.memory_plan import GpuMemory, MemoryPlan, cpu_plan
from engine.node.placement import Placement, place
from engine.node.sampler_memory import PAGE_TOKENS, token_bytes
from engine.planning.cores import Sides, cpu_speeds

# Assumptions, none of them measured here. First, the shares of a datasheet's figures that real kernels reach.
_BANDWIDTH_SHARE = 0.8
_FLOPS_SHARE = 0.6
LEARNER_MFU = 0.4
_ALL_REDUCE_SECONDS = 10e-6  # to start one
_HOST_SECONDS = 5e-6  # that a server's own code spends on a token
_BUILTIN_PASS_SECONDS = 17e-3  # that the host takes to launch a pass without CUDA graphs
_BUILTIN_PAGE_SECONDS = 1e-6  # that it takes before that, for each page of the cache
_PAUSE_SECONDS = 0.05  # for which neither side works, in each of the learner's turns
_SNAPSHOT_RATE = 10e9  # bytes a second, from a rank to the host
_SYNC_RATE = 4e9  # bytes a second, of writing a version and again of loading it
_PREFILL_KEYS = 1000  # that a prompt's token attends to, on average
_NODE_GPUS = 8  # Only the ranks on the engine's node write a version.
_FP32 = 4
# One core, roughly. A plan for a CPU is scaled to a past run.
CORE = Card(math.inf, 400e9, 15e9, link=math.inf)


class Hardware(Struct, kw_only=True):
    """A model on a node, which has `gpus` or else `cores`. `learner_flops` is the rate of one of them."""

    shape: Shape
    card: Card
    gpus: int
    cores: int = 1
    learner_flops: float
    slowdown: float = 1.0  # scales a sampler's times
    sync_seconds: float | None = None
    busy: Sides = Sides()  # the shares of the time, which matter where a split has too few cores

    @classmethod
    def by_datasheet(cls, shape: Shape, card: Card, gpus: int) -> Self:
        return cls(shape=shape, card=card, gpus=gpus, learner_flops=LEARNER_MFU * card.flops)

    def place(self, config: Config) -> Placement:
        return place(
            config, config.learner.ranks or 1, [str(index) for index in range(self.gpus)], self.cores
        )

    def speeds(self, config: Config) -> Sides:
        """A rank's speed and a sampler's, in units of one GPU or one core."""
        return Sides() if self.gpus else cpu_speeds(config, self.place(config), self.cores, self.busy)

    def least_memory(self, config: Config) -> float:
        """The bytes that each GPU must have for a layout."""
        return GpuMemory(config, self.shape, self.place(config)).least() if self.gpus else 0

    def plan_memory(self, config: Config) -> MemoryPlan:
        if not self.gpus:
            return cpu_plan(config, self.shape)
        return GpuMemory(config, self.shape, self.place(config)).plan(self.card.memory)


class PassCosts(Struct):
    """A server's times in seconds. A decode pass takes `fixed`, `row` a sample and `cached` a token read."""

    fixed: float
    row: float
    cached: float
    prefill: float  # a token
    launch: float = 0.0  # the least that any pass takes, since the host launches it while the GPU works
    listing: float = 0.0  # a cached token, before a decode pass is launched

    def decode(self, rows: float, read: float) -> float:
        """The time of a decode pass that reads so many cached tokens."""
        return max(self.launch, self.fixed + rows * self.row + read * self.cached) + read * self.listing


class ServerCosts(Struct, kw_only=True):
    """All that decides how long a server takes."""

    passes: PassCosts
    cache_tokens: float
    max_running: int
    sync: float
    pause: float = 0.0
    retracts: bool = True  # whether running requests are prefilled again after a sync
    loads_while_paused: bool = True
    reads_prompts_once: bool = False  # in a pass, for all of their samples


class RankCosts(Struct, kw_only=True):
    """A learner rank's rate in FLOP/s, and its times in seconds."""

    flops: float
    each_pass: float  # gathering weights and reducing gradients
    each_step: float  # the same, where it is done once a step
    snapshot: float  # gathering a version into host memory, while all ranks wait
    write: float  # writing it out, which needs no GPU


def pass_costs(config: Config, shape: Shape, card: Card, width: int = 1, slowdown: float = 1) -> PassCosts:
    """The costs of a server with a tensor parallelism of `width`."""
    byte_seconds = slowdown / (width * _BANDWIDTH_SHARE * card.bandwidth)
    flop_seconds = slowdown / (width * _FLOPS_SHARE * card.flops)
    reductions = 2 * shape.layers if width > 1 else 0
    exchange_seconds = reductions * 2 * shape.hidden / card.link  # for a token

    token_flops = shape.flops(tokens=1, pairs=0, logits=1)
    weights_read = config.value_bytes * token_flops / 2  # A weight takes part in two operations.
    passes = PassCosts(
        fixed=weights_read * byte_seconds + reductions * _ALL_REDUCE_SECONDS,
        row=token_flops * flop_seconds + exchange_seconds + _HOST_SECONDS,
        cached=token_bytes(shape, config, width) * byte_seconds,
        prefill=shape.flops(tokens=1, pairs=_PREFILL_KEYS, logits=0) * flop_seconds + exchange_seconds,
    )
    if config.sampler.backend == "builtin" and card.memory < math.inf:  # on a GPU
        passes.launch = slowdown * _BUILTIN_PASS_SECONDS
        passes.listing = slowdown * _BUILTIN_PAGE_SECONDS / PAGE_TOKENS
    return passes


def server_costs(config: Config, hardware: Hardware, budget: SamplerBudget) -> ServerCosts:
    """The costs of one of the config's samplers."""
    width = config.sampler.tensor_parallel or 1
    sglang = config.sampler.backend == "sglang"
    slowdown = hardware.slowdown / hardware.speeds(config).sampler
    return ServerCosts(
        passes=pass_costs(config, hardware.shape, hardware.card, width, slowdown),
        cache_tokens=budget.cache_tokens,
        max_running=budget.max_running,
        sync=hardware.sync_seconds or snapshot_bytes(hardware.shape, config) / _SYNC_RATE,
        pause=_PAUSE_SECONDS,
        retracts=sglang and not config.learner.lora_rank,
        loads_while_paused=sglang and bool(hardware.gpus),  # On a CPU a load takes the learner's cores.
        reads_prompts_once=not sglang,
    )


def rank_costs(config: Config, hardware: Hardware, budget: RankBudget) -> RankCosts:
    """The costs of one of the config's ranks. Collectives get no credit for overlapping with compute."""
    shape = hardware.shape
    ranks = config.learner.ranks or 1
    byte_seconds = (ranks - 1) / ranks / hardware.card.link
    reduce = _FP32 * shape.trained_parameters(config.learner.lora_rank) * byte_seconds
    gather_all = model_bytes(shape, config) * byte_seconds
    gather_trained = snapshot_bytes(shape, config) * byte_seconds
    each_pass = 0 if budget.whole_weights else 2 * gather_all  # forward and backward
    each_step = gather_trained if budget.whole_weights else 0
    if budget.whole_gradients:
        each_step += reduce
    else:
        each_pass += reduce

    writers = 1 if config.learner.lora_rank else min(ranks, _NODE_GPUS)
    part_bytes = snapshot_bytes(shape, config) / writers
    return RankCosts(
        flops=hardware.learner_flops * hardware.speeds(config).learner,
        each_pass=each_pass,
        each_step=each_step,
        snapshot=gather_trained + part_bytes / _SNAPSHOT_RATE,
        write=part_bytes / _SYNC_RATE,
    )
