"""The paper's 7B run on H100s, simulated: azr against the paper's schedule, no lag, and the lower bound."""

from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from msgspec.structs import replace

from bench.synchronous import Synchronous
from bench.timing import HOUR_SECONDS, Measurement
from engine import config_file
from engine.config import Config
from engine.messages import RankBudget, SamplerBudget
from engine.model.memory import model_bytes
from engine.model.shape import QWEN
from engine.node.cards import CARDS
from engine.node.memory_plan import MemoryPlan
from engine.node.sampler_memory import token_bytes
from engine.planning import simulation
from engine.planning.choice import weigh_layouts
from engine.planning.costs import Hardware, RankCosts, rank_costs
from engine.planning.layouts import with_layout
from engine.planning.plan import FP8_CACHE
from engine.planning.simulation import Prediction, Simulation
from engine.planning.stand_ins import ModelLearner
from engine.planning.workload import Workload

_WIDTHS = (1, 2, 4)  # of a server's tensor parallelism
_OFFICIAL_WIDTH = 2
# The official code's share of a GPU for its sampler, which must leave room for the learner.
_OFFICIAL_SAMPLER_MEMORY = 0.4


class _IdealLearner(ModelLearner):
    """The paper's learner, which is charged for no uneven passes, no collectives and no files."""

    def _seconds(self, work: list[float]) -> float:
        return sum(work) / self._ranks / self._costs.flops


def run() -> Iterator[Measurement]:
    for gpus in (4, 8, 64):
        yield from _measure(gpus)


def _measure(gpus: int) -> Iterator[Measurement]:
    hardware = Hardware.by_datasheet(QWEN["7B"], CARDS["H100"], gpus)
    asked = config_file.load("paper")
    config, best = _best(asked, hardware)

    def measurement(name: str, unit: str, *, ours: float, baseline: float, note: str) -> Measurement:
        name = f"simulated-{gpus}-{name}"
        return Measurement(name, unit, ours=ours, baseline=baseline, note=note, hardware="simulated H100s")

    def pace(name: str, ours: Prediction, baseline: Prediction, note: str = "") -> Measurement:
        return measurement(
            name,
            "steps an hour",
            ours=HOUR_SECONDS / ours.step_seconds,
            baseline=HOUR_SECONDS / baseline.step_seconds,
            note=note,
        )

    paper = {width: _simulate_paper(asked, hardware, width) for width in _WIDTHS}
    fastest = min(_WIDTHS, key=lambda width: paper[width].step_seconds)
    yield pace("paper", best, paper[fastest], f"the paper's schedule at its fastest width, {fastest}")
    yield pace("official", best, paper[_OFFICIAL_WIDTH], f"at the official code's width, {_OFFICIAL_WIDTH}")
    _, split = _best(replace(asked, placement="split"), hardware)
    yield pace("split", best, split, f"against {_describe(split)}")
    _, no_lag = _best(replace(asked, max_lag=0), hardware)
    yield pace("no-lag", best, no_lag, f"against {_describe(no_lag)}")

    bound = best.bounds[best.limit]
    yield measurement("bound", "s a step", ours=best.step_seconds, baseline=bound, note=_describe(best))
    yield measurement(
        "useful", "% of the node's time", ours=100 * best.useful_share, baseline=85, note="goal"
    )

    four_probes = replace(config, selfplay=replace(config.selfplay, probes=4))
    yield pace("4-probes", _simulate_at_length(four_probes, hardware), best)
    fp8_cache = replace(config, sampler=replace(config.sampler, flags=FP8_CACHE))
    yield pace("fp8-cache", _simulate_at_length(fp8_cache, hardware), best)
    four_samples = replace(config, selfplay=replace(config.selfplay, solver_samples=4))
    yield measurement(
        "samples",
        "trained samples a GPU-hour",
        ours=_samples_an_hour(_simulate_at_length(four_samples, hardware)) / gpus,
        baseline=_samples_an_hour(best) / gpus,
        note="solver_samples = 4 against 1",
    )


def _best(config: Config, hardware: Hardware) -> tuple[Config, Prediction]:
    layout = weigh_layouts(config, hardware, Workload())[0].layout
    return layout, _simulate_at_length(layout, hardware)


def _simulate_at_length(config: Config, hardware: Hardware, memory: MemoryPlan | None = None) -> Prediction:
    """Simulates more steps than a plan does, for a steadier mean."""
    with patch.multiple(simulation, _LEAST_WAVES=8, _LEAST_STEPS=16):
        return Simulation(config, hardware, Workload(), memory).run()


def _simulate_paper(config: Config, hardware: Hardware, width: int) -> Prediction:
    """Simulates the paper's schedule, in which every GPU both samples and learns."""
    shared = with_layout(replace(config, max_lag=0), "turns", ranks=hardware.gpus, width=width)
    room = width * _OFFICIAL_SAMPLER_MEMORY * hardware.card.memory - model_bytes(hardware.shape, config)
    cache_tokens = int(room / token_bytes(hardware.shape, config, width))
    sampler = SamplerBudget(room, cache_tokens, max_running=4096, prefill_tokens=8192)
    memory = MemoryPlan(RankBudget(), sampler, rank_parts={}, sampler_parts={})

    def ideal_costs(*arguments: Any) -> RankCosts:
        return replace(rank_costs(*arguments), each_step=0, write=0)

    with patch.multiple(simulation, Schedule=Synchronous, ModelLearner=_IdealLearner, rank_costs=ideal_costs):
        return _simulate_at_length(shared, hardware, memory)


def _samples_an_hour(prediction: Prediction) -> float:
    return HOUR_SECONDS * prediction.trained_samples / prediction.step_seconds


def _describe(prediction: Prediction) -> str:
    parts = [
        f"{prediction.placement} on {prediction.ranks} ranks",
        f"{prediction.servers} servers of {prediction.tensor_parallel}",
        f"bound by {prediction.limit}",
        f"{prediction.saturation:.0%} of saturation",
        f"{prediction.sync_loss:.0%} on syncs",
        f"learner {prediction.learner_busy:.0%} busy",
    ]
    return "; ".join(parts)
