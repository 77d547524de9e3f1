"""Picks the fastest of the layouts that fit, by simulating those that could be."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.config import Config
from engine.planning.costs import Hardware
from engine.planning.layouts import fitting_layouts
from engine.planning.refusal import nothing_fits
from engine.planning.simulation import Prediction, Simulation
from engine.planning.workload import Workload

_PER_WIDTH = 3  # splits tried for each width, at the most
_NEAR_BALANCE = 0.85  # The search is centred on this share of the ranks that would balance the load.


class Weighed(NamedTuple):
    layout: Config
    prediction: Prediction


def settle_layout(config: Config, hardware: Hardware) -> Config:
    """The config with its placement, its ranks and its servers' width set. Raises if nothing fits."""
    fitting = _fitting(config, hardware)
    return fitting[0] if len(fitting) == 1 else weigh_layouts(config, hardware, Workload())[0].layout


def weigh_layouts(config: Config, hardware: Hardware, workload: Workload) -> list[Weighed]:
    """The layouts that fit and are worth simulating, fastest first."""

    def weigh(layout: Config) -> Weighed:
        return Weighed(layout, Simulation(layout, hardware, workload).run())

    fitting = _fitting(config, hardware)
    splits = [layout for layout in fitting if not layout.takes_turns]
    weighed = [weigh(layout) for layout in fitting if layout.takes_turns]
    if splits:
        first = weigh(splits[0])
        weighed += [first, *map(weigh, _near_balance(splits[1:], first.prediction, hardware.gpus))]
    return sorted(weighed, key=lambda entry: entry.prediction.step_seconds)


def _fitting(config: Config, hardware: Hardware) -> list[Config]:
    fitting = fitting_layouts(config, hardware)
    if not fitting:
        raise nothing_fits(config, hardware)
    return fitting


def _near_balance(splits: Sequence[Config], known: Prediction, gpus: int) -> list[Config]:
    """For each width, the splits near that at which both sides have the same load. The best is among them."""
    learning = known.learner_busy * known.ranks
    sampling = known.saturation * known.servers * known.tensor_parallel
    centre = _NEAR_BALANCE * gpus * learning / (learning + sampling)
    chosen = []
    for width in dict.fromkeys(split.sampler.tensor_parallel for split in splits):
        peers = [split for split in splits if split.sampler.tensor_parallel == width]
        peers.sort(key=lambda split: abs((split.learner.ranks or 1) - centre))
        chosen += peers[:_PER_WIDTH]
    return chosen
