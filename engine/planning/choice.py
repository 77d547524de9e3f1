"""Picks the fastest of the layouts that fit, by simulating those that could be."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from engine.config import Config
from engine.planning.costs import Hardware
from engine.planning.layouts import fitting_layouts
from engine.planning.parallel import run_all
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

    def weigh(layouts: Sequence[Config]) -> list[Weighed]:
        predictions = run_all([Simulation(layout, hardware, workload) for layout in layouts])
        return list(map(Weighed, layouts, predictions, strict=True))

    fitting = _fitting(config, hardware)
    splits = [layout for layout in fitting if not layout.takes_turns]
    turns = [layout for layout in fitting if layout.takes_turns]
    weighed = weigh(turns + splits[:1])
    if splits:
        first_split = weighed[-1].prediction
        weighed += weigh(_near_balance(splits[1:], first_split, hardware.gpus))
    return sorted(weighed, key=lambda entry: entry.prediction.step_seconds)


def cost_of_builtin(config: Config, hardware: Hardware) -> str:
    """What a settled layout on GPUs loses by the built-in sampler, in words."""
    if not hardware.shape.packed:
        return "it decodes this model one request at a time, which leaves a GPU nearly idle"
    with_sglang = replace(config, sampler=replace(config.sampler, backend="sglang"))
    sglang_fits = hardware.least_memory(with_sglang) <= hardware.card.memory
    variants = [config, with_sglang] if sglang_fits else [config]
    predictions = run_all([Simulation(variant, hardware, Workload()) for variant in variants])
    seconds = predictions[0].step_seconds
    cost = f"simulated, a step takes {seconds:,.0f} s"
    if not sglang_fits:
        return cost
    gain = seconds / predictions[1].step_seconds
    return f"{cost}, which is {gain:.1f}x as long as with SGLang in the same layout"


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
