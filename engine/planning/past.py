"""Takes lengths and rates from a finished run."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from engine import config_file
from engine.errors import AzrError
from engine.planning.costs import Hardware, Workload
from engine.planning.simulation import Simulation
from engine.planning.split import with_split
from engine.store import database

_RECENT_STEPS = 20
_FITTING_ROUNDS = 3


def learn_from(run: Path, hardware: Hardware) -> tuple[Hardware, Workload]:
    """The learner's rate is read off. A sampler's times are scaled until a replay is as busy as the run."""
    past = config_file.build({k: v for k, v in database.read_settings(run).items() if v is not None})
    sampler = past.sampler
    ranks = past.learner.ranks or 1
    steps = database.read_steps(run)
    # In the first steps the pipeline fills, and in the last it drains.
    steps = steps[1 : len(steps) - past.max_lag][-_RECENT_STEPS:]
    if not steps:
        raise AzrError(f"{run} has too few steps to learn from. It needs {past.max_lag + 2}.")
    responses = defaultdict(list)
    query = "SELECT kind, role, tokens FROM rollouts WHERE step BETWEEN ? AND ?"
    for row in database.select(run, query, steps[0]["step"], steps[-1]["step"]):
        responses[f"{row['kind']}/{row['role']}"].append(row["tokens"])
    workload = Workload(
        {batch: fmean(step["prompt_tokens"][batch] for step in steps) for batch in responses},
        dict(responses),
        {kind: fmean(step["valid"][kind] or 0 for step in steps) for kind in steps[0]["valid"]},
    )
    flops, seconds = (sum(step[name] for step in steps) for name in ("trained_flops", "learner_seconds"))
    sync = fmean(step["sync_seconds"] for step in steps)
    hardware = replace(hardware, learner_flops=flops / seconds / ranks, sync_seconds=sync)
    busy = fmean(step["busy_seconds"]["sampler"] for step in steps)
    past = with_split(past, ranks, steps[0]["samplers"], sampler.tensor_parallel)
    for _ in range(_FITTING_ROUNDS):
        replay = Simulation(past, hardware, workload).run()
        hardware.slowdown *= busy / (replay.sampler_busy * replay.step_seconds)
    return hardware, workload
