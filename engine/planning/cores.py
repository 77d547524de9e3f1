"""How fast each side runs on a CPU, in units of one core to itself."""

from typing import NamedTuple

from engine.config import Config
from engine.node.placement import Placement

# The shares of each side's time that threads divide, as measured with the quickstart on one and two cores.
_LEARNER_PARALLEL = 0.8
_SAMPLER_PARALLEL = 0.4


class Sides(NamedTuple):
    """A figure for a learner rank, and one for a sampler."""

    learner: float = 1.0
    sampler: float = 1.0


def cpu_speeds(config: Config, placement: Placement, cores: int, busy: Sides) -> Sides:
    """Each side's speed. `busy` is the share of the time for which each holds its cores in a split."""
    rank_threads = placement.learner.threads
    sampler_threads = placement.samplers[0].threads if placement.samplers else 1
    learning = rank_threads * (config.learner.ranks or 1)
    sampling = sampler_threads * len(placement.samplers)

    def crowding(own: int, other: int, other_busy: float) -> float:
        """How much longer work takes for want of cores."""
        alone = max(1, own / cores)
        together = max(1, (own + other) / cores)
        return alone if config.takes_turns else alone + other_busy * (together - alone)

    return Sides(
        learner=_speedup(rank_threads, _LEARNER_PARALLEL) / crowding(learning, sampling, busy.sampler),
        sampler=_speedup(sampler_threads, _SAMPLER_PARALLEL) / crowding(sampling, learning, busy.learner),
    )


def _speedup(threads: int, parallel: float) -> float:
    """Amdahl's law."""
    return 1 / (1 - parallel + parallel / threads)
