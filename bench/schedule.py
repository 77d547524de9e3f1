"""Real runs on this machine: azr against the paper's schedule and no lag, and `azr plan` against them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from bench.synchronous import Synchronous
from bench.timing import Result
from engine import config_file
from engine.planning.plan import make_plan
from engine.runtime.train import Run
from engine.schedule import Schedule
from engine.store.database import read_steps
from sandbox import usable_cores

# A model that does not move makes the same work at every step.
_COMMON = ("learner.learning_rate=0", "metrics.port=0", "steps=6", "device=cpu")
_SHARING = (f"sampler.threads={usable_cores()}", f"learner.threads={usable_cores()}")
_OTHER_WORK = ("selfplay.batch_size=4", "selfplay.probes=8", "selfplay.solver_samples=4")


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        fitted = Path(folder) / "lagged"
        lagged = _step_seconds(fitted)
        on_policy = _step_seconds(Path(folder) / "on-policy", "max_lag=0")
        paper = _step_seconds(Path(folder) / "paper", "max_lag=0", *_SHARING, schedule=Synchronous)
        yield Result(
            "schedule", "steps an hour", 3600 / lagged, 3600 / paper, note="against the paper's schedule"
        )
        yield Result(
            "schedule-lag", "steps an hour", 3600 / lagged, 3600 / on_policy, note="against max_lag = 0"
        )
        other = _step_seconds(Path(folder) / "other", *_OTHER_WORK)
        for name, settings, real in (
            ("no-lag", ["max_lag=0"], on_policy),
            ("other-work", _OTHER_WORK, other),
        ):
            plan = make_plan(config_file.load("quickstart", [*_COMMON, *settings]), None, None, fitted, None)
            yield Result(f"plan-{name}", "s a step, predicted against real", plan.step_seconds, real)


def _step_seconds(path: Path, *settings: str, schedule: type[Schedule] = Schedule) -> float:
    trained = Run(config_file.load("quickstart", [*_COMMON, *settings]), path)
    trained.schedule = schedule
    trained.train()
    return fmean(step["seconds"] for step in read_steps(path)[1:])
