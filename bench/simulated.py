"""The paper's 7B run on H100s, simulated: azr against the paper's schedule, no lag, and the lower bound."""

from collections.abc import Iterator

from msgspec.structs import replace

from bench.synchronous import Synchronous
from bench.timing import Result
from engine import config_file
from engine.model.shape import QWEN
from engine.node.gpus import CARDS
from engine.planning.costs import LEARNER_MFU, Hardware, Workload, server_costs
from engine.planning.simulation import Simulation
from engine.planning.split import rank_splits, with_split

# The official code's share of a GPU for its sampler, which must leave room for the learner, and its width.
_SAMPLER_MEMORY = 0.4
_OFFICIAL_WIDTH = 2


def run() -> Iterator[Result]:
    for gpus in (4, 8, 64):
        yield from _on(gpus)


def _on(gpus: int) -> Iterator[Result]:
    config = config_file.load("paper")
    card = CARDS["H100"]
    work = Workload()
    hardware = Hardware(QWEN["7B"], card, gpus, LEARNER_MFU * card.flops)

    def result(name: str, unit: str, ours: float, baseline: float, note: str) -> Result:
        return Result(f"simulated-{gpus}-{name}", unit, ours, baseline, note=note, hardware="simulated H100s")

    def hourly(name: str, seconds: float, note: str) -> Result:
        return result(name, "steps an hour", 3600 / best.step_seconds, 3600 / seconds, note)

    split = rank_splits(config, hardware, work)[0]
    config = with_split(config, split.ranks, split.servers, split.tensor_parallel)
    best = Simulation(config, hardware, work, cycles=8).run()
    papers = {}
    for width in (1, 2, 4):
        shared = with_split(replace(config, max_lag=0), gpus, gpus // width, width)
        costs = server_costs(shared, hardware, _SAMPLER_MEMORY)
        papers[width] = Simulation(shared, hardware, work, costs, Synchronous).run().step_seconds
    fastest = min(papers, key=papers.__getitem__)
    yield hourly("paper", papers[fastest], f"the paper's schedule at its fastest width, {fastest}")
    yield hourly("official", papers[_OFFICIAL_WIDTH], f"at the official code's width, {_OFFICIAL_WIDTH}")
    yield hourly("no-lag", rank_splits(replace(config, max_lag=0), hardware, work)[0].step_seconds, "")
    note = f"{best.ranks} ranks, {best.servers} servers of {best.tensor_parallel}; bound by {best.limit}; "
    note += f"{best.saturation:.0%} of saturation; {best.sync_loss:.0%} lost to syncs; "
    note += f"learner {best.learner_busy:.0%} busy"
    yield result("bound", "s a step", best.step_seconds, best.bounds[best.limit], note)
    more = Simulation(
        replace(config, selfplay=replace(config.selfplay, solver_samples=4)), hardware, work
    ).run()
    ours, before = (3600 * run.trained_samples / run.step_seconds / gpus for run in (more, best))
    yield result("samples", "trained samples a GPU-hour", ours, before, "solver_samples = 4 against 1")
