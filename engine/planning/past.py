"""Takes lengths and rates from a finished run."""

from collections import defaultdict
from statistics import fmean

from msgspec.structs import replace

from engine.errors import AzrError
from engine.planning.costs import Hardware
from engine.planning.simulation import Simulation
from engine.planning.workload import Workload
from engine.store import database
from engine.store.records import StepSummary
from engine.store.run import Run

_RECENT_STEPS = 20
_FITTING_ROUNDS = 3


def learn_from(run: Run, hardware: Hardware) -> tuple[Hardware, Workload]:
    """The hardware with the run's rates, and the run's workload.

    The learner's rate is read off. A sampler's times are scaled until a replay is as busy as the run.
    """
    past = run.config
    ranks = past.learner.ranks or 1
    steps = run.steps()
    # In the first steps the pipeline fills, and in the last it drains.
    steps = steps[1 : len(steps) - past.max_lag][-_RECENT_STEPS:]
    if not steps:
        raise AzrError(f"{run.path} has too few steps to learn from. It needs {past.max_lag + 2}.")
    workload = _workload(run, steps)
    flops_rate = sum(step.trained_flops for step in steps) / sum(step.learner_seconds for step in steps)
    sync_seconds = fmean(step.sync_seconds for step in steps)
    hardware = replace(hardware, learner_flops=flops_rate / ranks, sync_seconds=sync_seconds)

    busy = fmean(step.busy_seconds["sampler"] for step in steps)
    for _ in range(_FITTING_ROUNDS):
        replay = Simulation(past, hardware, workload).run()
        hardware.slowdown *= busy / (replay.sampler_busy * replay.step_seconds)
    return hardware, workload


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
