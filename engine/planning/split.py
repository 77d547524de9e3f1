"""Picks how many GPUs learn, and how wide the servers on the others are."""

from collections.abc import Iterator, Sequence
from itertools import product

from msgspec.structs import replace

from engine.config import Config
from engine.errors import AzrError
from engine.model import memory
from engine.model.shape import Shape
from engine.node.gpus import CARDS, Gpu
from engine.planning.costs import LEARNER_MFU, Hardware, Workload, server_costs
from engine.planning.simulation import Prediction, Simulation

_WIDTHS = (1, 2, 4)
_PER_WIDTH = 3  # splits tried for each width, at the most
_NEAR_BALANCE = 0.85  # The search is centred on this share of the ranks that would balance the load.


def with_split(config: Config, ranks: int, servers: int | None, width: int | None) -> Config:
    """The config with these ranks and servers. `width` is a server's tensor parallelism."""
    sampler = replace(config.sampler, servers=servers, tensor_parallel=width)
    return replace(config, sampler=sampler, learner=replace(config.learner, ranks=ranks))


def settle_split(config: Config, shape: Shape, gpus: Sequence[Gpu]) -> Config:
    """The config with `learner.ranks` set and, where that was left open, the servers' width too."""
    sampler = config.sampler
    ranks = config.learner.ranks
    if ranks or len(gpus) < 2:
        ranks = ranks or 1
    elif sampler.urls or sampler.backend == "builtin":
        ranks = len(gpus) if sampler.urls else len(gpus) - 1
    else:
        capacity = min(gpu.memory for gpu in gpus)
        card = replace(gpus[0].card or CARDS["A100"], memory=capacity)
        hardware = Hardware(shape, card, len(gpus), LEARNER_MFU * card.flops)
        best = rank_splits(config, hardware, Workload())[0]
        return with_split(config, best.ranks, best.servers, best.tensor_parallel)
    return with_split(config, ranks, sampler.servers, sampler.tensor_parallel)


def rank_splits(config: Config, hardware: Hardware, workload: Workload) -> list[Prediction]:
    """The splits that fit in memory and are worth simulating, fastest first."""
    splits = list(_splits(config, hardware))
    if not splits:
        raise AzrError(
            f"No split of {hardware.gpus} GPUs of {hardware.card.memory / 1e9:.0f} GB holds the learner "
            "and a sampler for this model. Use more GPUs, or lower learner.micro_batch_tokens."
        )
    first = Simulation(splits[0], hardware, workload).run()
    # The best lies near the split at which both sides have the same load.
    learning = first.bounds["learner"] * first.ranks
    sampling = first.bounds["samplers"] * first.servers * first.tensor_parallel
    balanced = hardware.gpus * learning / (learning + sampling)
    predictions = [first]
    for width in _WIDTHS:
        peers = [split for split in splits[1:] if (split.sampler.tensor_parallel or 1) == width]
        peers.sort(key=lambda split: abs((split.learner.ranks or 1) - _NEAR_BALANCE * balanced))
        predictions += [Simulation(split, hardware, workload).run() for split in peers[:_PER_WIDTH]]
    return sorted(predictions, key=lambda prediction: prediction.step_seconds)


def _splits(config: Config, hardware: Hardware) -> Iterator[Config]:
    """Each split that the config allows, that leaves no GPU over unless the config says so, and that fits."""
    sampler = config.sampler
    widths: Sequence[int] = _WIDTHS
    if sampler.backend == "builtin" or sampler.tensor_parallel:
        widths = [sampler.tensor_parallel or 1]
    rank_counts = [config.learner.ranks] if config.learner.ranks else range(1, hardware.gpus)
    for width, ranks in product(widths, rank_counts):
        most, left_over = divmod(hardware.gpus - ranks, width)
        servers = 1 if sampler.backend == "builtin" else sampler.servers or most
        if not 0 < servers <= most or (left_over and not config.learner.ranks):
            continue
        split = with_split(config, ranks, servers, width)
        if hardware.shape.heads % width == 0 and _fits(split, hardware, ranks):
            yield split


def _fits(split: Config, hardware: Hardware, ranks: int) -> bool:
    """Whether both the learner and a server can hold the longest sample."""
    longest = split.selfplay.longest
    if not memory.fits(hardware.shape, split, ranks, longest, hardware.card.memory):
        return False
    return server_costs(split, hardware).cache_tokens > longest
