"""Takes lengths and rates from a finished run."""

from collections import defaultdict
from statistics import fmean

from msgspec.structs import replace

from engine.config import Config
from engine.errors import AzrError
from engine.planning.cores import Sides
from engine.planning.costs import LEARNER_MFU, Hardware
from engine.planning.simulation import Simulation
from engine.planning.workload import Workload
from engine.store import database
from engine.store.records import StepSummary
from engine.store.run import Run

_RECENT_STEPS = 20
_FITTING_ROUNDS = 4


def learn_from(run: Run, hardware: Hardware) -> tuple[Hardware, Workload]:
    """The hardware with the run's rates, and the run's workload.

    The learner's rate and a sampler's times are scaled until a replay is as busy as the run.
    """
    steps = run.steps()
    max_lag = run.config.max_lag
    # In the first steps the pipeline fills, and in the last it drains.
    steps = steps[1 : len(steps) - max_lag][-_RECENT_STEPS:]
    if not steps:
        raise AzrError(f"{run.path} has too few steps to learn from. It needs {max_lag + 2}.")
    if not any(step.trained_flops for step in steps):
        raise AzrError(
            f"In {run.path} no sample has had an advantage lately, so the learner's pace is unknown."
        )
    workload = _workload(run, steps)
    past, node = _as_it_ran(run.config, steps[0].samplers, hardware)

    seconds = fmean(step.seconds for step in steps)
    learning = fmean(step.learner_seconds for step in steps)
    sampling = fmean(step.busy_seconds["sampler"] for step in steps)
    if not (past.takes_turns and node.gpus):  # There, the learner's turns hide how long a sync takes.
        node.sync_seconds = fmean(step.sync_seconds for step in steps)
    if not past.takes_turns:
        node.busy = Sides(learner=min(1, learning / seconds), sampler=min(1, sampling / seconds))
    if not node.gpus:
        # Cores differ far more in arithmetic than in bandwidth, and the learner's rate tells which this is.
        cores = (past.learner.ranks or 1) * node.speeds(past).learner
        node.learner_flops = fmean(step.trained_flops for step in steps) / learning / cores
        node.card = replace(node.card, flops=node.learner_flops / LEARNER_MFU)
    for _ in range(_FITTING_ROUNDS):
        replay = Simulation(past, node, workload).run()
        node.learner_flops *= replay.learner_busy * replay.step_seconds / learning
        node.slowdown *= sampling / (replay.sampler_busy * replay.step_seconds)
    return replace(node, gpus=hardware.gpus, card=replace(node.card, memory=hardware.card.memory)), workload


def _as_it_ran(config: Config, samplers: int, hardware: Hardware) -> tuple[Config, Hardware]:
    """A run's layout, as if all its processes had been on one node, and that node."""
    ranks = config.learner.ranks or 1
    sampler = config.sampler
    if sampler.backend == "sglang":
        sampler = replace(sampler, urls=(), servers=samplers)
    config = replace(config, sampler=sampler, learner=replace(config.learner, ranks=ranks, launcher=()))
    if not hardware.gpus:
        return config, replace(hardware)
    sampling = 0 if config.takes_turns else samplers * (sampler.tensor_parallel or 1)
    node = replace(hardware, gpus=ranks + sampling)
    node.card = replace(node.card, memory=max(node.card.memory, node.least_memory(config)))  # It did fit.
    return config, node


def _workload(run: Run, steps: list[StepSummary]) -> Workload:
    responses = defaultdict(list)
    query = "SELECT kind, role, tokens FROM rollouts WHERE step BETWEEN ? AND ?"
    for row in database.select(run.path, query, steps[0].step, steps[-1].step):
        responses[f"{row['kind']}/{row['role']}"].append(row["tokens"])
    return Workload(
        prompts={batch: fmean(step.prompt_tokens[batch] for step in steps) for batch in responses},
        responses=dict(responses),
        valid={kind: fmean(step.valid[kind] or 0 for step in steps) for kind in steps[0].valid},
    )
