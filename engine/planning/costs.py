"""What a simulated run is made of: the lengths of its samples, and the time that each piece of work takes."""

import math
from collections.abc import Sequence
from random import Random

from msgspec import Struct

from engine.config import Config
from engine.model.memory import USABLE, model_bytes, snapshot_bytes
from engine.model.shape import Shape
from engine.node.gpus import Card

# Assumptions, none of them measured here. First, the shares of a datasheet's figures that real kernels reach.
_BANDWIDTH_SHARE = 0.8
_FLOPS_SHARE = 0.6
LEARNER_MFU = 0.4
_ALL_REDUCE_SECONDS = 10e-6  # to start one
_HOST_SECONDS = 5e-6  # that a server's own code spends on a token
_ALL_REDUCE_RATE = 200e9  # bytes a second
_COPY_RATE = 10e9  # bytes a second, of a copy of the weights
_PREFILL_KEYS = 1000  # that a prompt's token attends to, on average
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
    """Lengths by batch, and the share of proposals that are valid by kind. What is missing has a default."""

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
    """A model on a node. `learner_flops` is a rank's rate, and `slowdown` scales a sampler's times."""

    shape: Shape
    card: Card
    gpus: int
    learner_flops: float
    slowdown: float = 1.0
    sync_seconds: float | None = None


class ServerCosts(Struct):
    """A server's times in seconds. A decode pass takes `fixed`, `row` a sample and `cached` a token read."""

    fixed: float
    row: float
    cached: float
    prefill: float  # a token
    sync: float
    retracts: bool  # whether running requests are prefilled again after a sync
    cache_tokens: float
    max_running: int


def server_costs(config: Config, hardware: Hardware) -> ServerCosts:
    """The costs of one server, as wide as the config says."""
    shape = hardware.shape
    card = hardware.card
    server_gpus = config.sampler.tensor_parallel or 1
    byte_seconds = hardware.slowdown / (server_gpus * _BANDWIDTH_SHARE * card.bandwidth)
    flop_seconds = hardware.slowdown / (server_gpus * _FLOPS_SHARE * card.flops)
    reductions = 2 * shape.layers if server_gpus > 1 else 0
    exchange_seconds = reductions * 2 * shape.hidden / _ALL_REDUCE_RATE  # for a token

    token_flops = shape.flops(tokens=1, pairs=0, logits=1)
    weights_read = config.value_bytes * token_flops / 2  # A weight takes part in two operations.
    key_head_copies = max(1, server_gpus / shape.key_heads)  # Spare GPUs hold copies of a key head.
    token_bytes = config.value_bytes * shape.cached_values * key_head_copies
    sglang = config.sampler.backend == "sglang"
    if sglang:
        cache_tokens = (server_gpus * USABLE * card.memory - model_bytes(shape, config)) / token_bytes
    else:
        cache_tokens = config.sampler.cache_gb * 1e9 / (4 * shape.cached_values)  # always in fp32
    return ServerCosts(
        fixed=weights_read * byte_seconds + reductions * _ALL_REDUCE_SECONDS,
        row=token_flops * flop_seconds + exchange_seconds + _HOST_SECONDS,
        cached=token_bytes * byte_seconds,
        prefill=shape.flops(tokens=1, pairs=_PREFILL_KEYS, logits=0) * flop_seconds + exchange_seconds,
        sync=hardware.sync_seconds or copy_seconds(shape, config),
        retracts=sglang and not config.learner.lora_rank,
        cache_tokens=cache_tokens,
        max_running=4096 if sglang else config.sampler.max_running,
    )


def copy_seconds(shape: Shape, config: Config) -> float:
    """The time to copy one published version."""
    return snapshot_bytes(shape, config) / _COPY_RATE
