"""The paper's 7B run on H100s, simulated: azr against the paper's schedule, no lag, and the lower bound."""

from collections.abc import Iterator
from unittest.mock import patch

from msgspec.structs import replace

from bench.synchronous import Synchronous
from bench.timing import HOUR_SECONDS, Measurement
from engine import config_file
from engine.config import Config
from engine.model.shape import QWEN
from engine.node.gpus import CARDS
from engine.planning import costs, simulation
from engine.planning.costs import LEARNER_MFU, Hardware, Workload
from engine.planning.simulation import Prediction, Simulation
from engine.planning.split import rank_splits, with_split

_WIDTHS = (1, 2, 4)  # of a server's tensor parallelism
_OFFICIAL_WIDTH = 2
# The official code's share of a GPU for its sampler, which must leave room for the learner.
_OFFICIAL_SAMPLER_MEMORY = 0.4


def run() -> Iterator[Measurement]:
    for gpus in (4, 8, 64):
        yield from _measure(gpus)


def _measure(gpus: int) -> Iterator[Measurement]:
    card = CARDS["H100"]
    hardware = Hardware(QWEN["7B"], card, gpus, learner_flops=LEARNER_MFU * card.flops)
    config = config_file.load("paper")
    split = rank_splits(config, hardware, Workload())[0]
    config = with_split(config, ranks=split.ranks, servers=split.servers, width=split.tensor_parallel)
    best = _simulate_at_length(config, hardware)

    def measurement(name: str, unit: str, *, ours: float, baseline: float, note: str) -> Measurement:
        name = f"simulated-{gpus}-{name}"
        return Measurement(name, unit, ours=ours, baseline=baseline, note=note, hardware="simulated H100s")

    def against(name: str, other: Prediction, note: str = "") -> Measurement:
        ours = HOUR_SECONDS / best.step_seconds
        baseline = HOUR_SECONDS / other.step_seconds
        return measurement(name, "steps an hour", ours=ours, baseline=baseline, note=note)

    paper = {width: _simulate_paper(config, hardware, width) for width in _WIDTHS}
    fastest = min(_WIDTHS, key=lambda width: paper[width].step_seconds)
    yield against("paper", paper[fastest], f"the paper's schedule at its fastest width, {fastest}")
    yield against("official", paper[_OFFICIAL_WIDTH], f"at the official code's width, {_OFFICIAL_WIDTH}")

    no_lag = rank_splits(replace(config, max_lag=0), hardware, Workload())[0]
    yield against("no-lag", no_lag)

    bound = best.bounds[best.limit]
    yield measurement("bound", "s a step", ours=best.step_seconds, baseline=bound, note=_describe(best))

    four_samples = replace(config, selfplay=replace(config.selfplay, solver_samples=4))
    more = Simulation(four_samples, hardware, Workload()).run()
    yield measurement(
        "samples",
        "trained samples a GPU-hour",
        ours=_samples_an_hour(more) / gpus,
        baseline=_samples_an_hour(best) / gpus,
        note="solver_samples = 4 against 1",
    )


def _simulate_at_length(config: Config, hardware: Hardware) -> Prediction:
    """Simulates more steps than a plan does, for a steadier mean."""
    with patch.multiple(simulation, _LEAST_WAVES=8, _LEAST_STEPS=16):
        return Simulation(config, hardware, Workload()).run()


def _simulate_paper(config: Config, hardware: Hardware, width: int) -> Prediction:
    """Simulates the paper's schedule, in which every GPU both samples and learns."""
    on_policy = replace(config, max_lag=0)
    shared = with_split(on_policy, ranks=hardware.gpus, servers=hardware.gpus // width, width=width)
    with (
        patch.object(costs, "USABLE", _OFFICIAL_SAMPLER_MEMORY),
        patch.object(simulation, "Schedule", Synchronous),
    ):
        return Simulation(shared, hardware, Workload()).run()


def _samples_an_hour(prediction: Prediction) -> float:
    return HOUR_SECONDS * prediction.trained_samples / prediction.step_seconds


def _describe(prediction: Prediction) -> str:
    parts = [
        f"{prediction.ranks} ranks, {prediction.servers} servers of {prediction.tensor_parallel}",
        f"bound by {prediction.limit}",
        f"{prediction.saturation:.0%} of saturation",
        f"{prediction.sync_loss:.0%} lost to syncs",
        f"learner {prediction.learner_busy:.0%} busy",
    ]
    return "; ".join(parts)
