"""What a simulated run is made of: the lengths of its samples, and the time that each piece of work takes."""

import math
from collections.abc import Sequence
from random import Random

from msgspec import Struct

from engine.config import Config
from engine.model.memory import USABLE, model_bytes, snapshot_bytes
from engine.model.shape import Shape
from engine.node.gpus import Card

# Assumptions, none of them measured here: the shares of a datasheet's figures that real kernels reach,
_BANDWIDTH_SHARE = 0.8
_FLOPS_SHARE = 0.6
LEARNER_MFU = 0.4
# the seconds that an all-reduce takes to start, and that a server's own code spends on a token,
_ALL_REDUCE = 10e-6
_HOST = 5e-6
# and the bytes a second of an all-reduce, and of a copy of the weights.
_LINK = 200e9
_COPY = 10e9
# The balance of one core. Only its proportions matter, since a plan for a CPU is scaled to a past run.
CORE = Card(math.inf, 400e9, 15e9)

# Mean tokens of a prompt and of a response. A kind that is not here counts as deduction.
_LENGTHS = {
    "deduction/propose": (2000, 1000),
    "abduction/propose": (2000, 1000),
    "induction/propose": (500, 1000),
    "deduction/solve": (400, 700),
    "abduction/solve": (400, 1800),
    "induction/solve": (600, 1000),
}


class Workload(Struct):
    """By batch name, but for `valid`, which is by kind. What is missing takes its default."""

    prompts: dict[str, float] = {}
    responses: dict[str, Sequence[int]] = {}
    valid: dict[str, float] = {}

    def prompt(self, batch: str) -> int:
        return round(self.prompts.get(batch) or _default(batch)[0])

    def response(self, batch: str, rng: Random) -> int:
        """A past length, or else a log-normal one with a sigma of 1."""
        if seen := self.responses.get(batch):
            return rng.choice(seen)
        return math.ceil(rng.lognormvariate(math.log(_default(batch)[1]) - 0.5, 1))


def _default(batch: str) -> tuple[int, int]:
    return _LENGTHS.get(batch) or _LENGTHS[f"deduction/{batch.rpartition('/')[2]}"]


class Hardware(Struct):
    """`learner_flops` is one rank's rate. `slowdown` scales a sampler's times to those of a past run."""

    shape: Shape
    card: Card
    gpus: int
    learner_flops: float
    slowdown: float = 1.0
    sync_seconds: float | None = None


class ServerCosts(Struct):
    """In seconds. A decode pass takes `fixed`, plus `row` a sample, plus `cached` a token read."""

    fixed: float
    row: float
    cached: float
    prefill: float  # a token
    sync: float
    retracts: bool  # whether running requests are prefilled again after a sync
    cache_tokens: float
    max_running: int


def server_costs(config: Config, hardware: Hardware, memory_share: float = USABLE) -> ServerCosts:
    shape = hardware.shape
    card = hardware.card
    width = config.sampler.tensor_parallel or 1
    byte = hardware.slowdown / (width * _BANDWIDTH_SHARE * card.bandwidth)
    flop = hardware.slowdown / (width * _FLOPS_SHARE * card.flops)
    weights = model_bytes(shape, config)
    reductions = (width > 1) * 2 * shape.layers
    # Spare GPUs hold copies of a key head.
    token = config.value_bytes * shape.cached_values * max(1, width / shape.key_heads)
    exchange = reductions * 2 * shape.hidden / _LINK
    sglang = config.sampler.backend == "sglang"
    cache = (
        width * memory_share * card.memory - weights
        if sglang
        else config.sampler.cache_gb * 1e9 * config.value_bytes / 4
    )
    weights_read = config.value_bytes * shape.flops(1, 0, 1) / 2  # A weight takes part in two operations.
    return ServerCosts(
        fixed=weights_read * byte + reductions * _ALL_REDUCE,
        row=shape.flops(1, 0, 1) * flop + exchange + _HOST,
        cached=token * byte,
        prefill=shape.flops(1, 1000, 0) * flop + exchange,
        sync=hardware.sync_seconds or copy_seconds(shape, config),
        retracts=sglang and not config.learner.lora_rank,
        cache_tokens=cache / token,
        max_running=4096 if sglang else config.sampler.max_running,
    )


def copy_seconds(shape: Shape, config: Config) -> float:
    return snapshot_bytes(shape, config) / _COPY
