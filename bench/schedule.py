"""Real runs on this machine: azr against the paper's schedule and no lag, and `azr plan` against them."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import azr
from bench.synchronous import Synchronous
from bench.timing import HOUR_SECONDS, SMALL_RUN, Measurement
from engine.cli import tune_garbage_collector
from sandbox import usable_cores

# A model that does not move makes the same work at every step.
_COMMON = {"learner.learning_rate": 0, "metrics.port": 0, "steps": 6, "device": "cpu"}
_NO_LAG = {"max_lag": 0}
_ALL_CORES = {"sampler.threads": usable_cores(), "learner.threads": usable_cores()}
_OTHER_WORK = {"selfplay.batch_size": 4, "selfplay.probes": 8, "selfplay.solver_samples": 4}


def run() -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lagged = _train(folder / "lagged", {})
        on_policy = _train(folder / "on-policy", _NO_LAG)
        with patch("engine.runtime.training.Schedule", Synchronous):
            paper = _train(folder / "paper", _NO_LAG | _ALL_CORES)
        yield _pace("schedule", ours=lagged, baseline=paper, note="against the paper's schedule")
        yield _pace("schedule-lag", ours=lagged, baseline=on_policy, note="against max_lag = 0")

        other_work = _train(folder / "other", _OTHER_WORK)
        yield _prediction("plan-no-lag", _NO_LAG, like=lagged, real=on_policy)
        yield _prediction("plan-other-work", _OTHER_WORK, like=lagged, real=other_work)


def _train(path: Path, overrides: Mapping[str, object]) -> azr.Run:
    train = azr.train  # loaded now, so that its modules are frozen too
    tune_garbage_collector()
    return train(SMALL_RUN, path, {**_COMMON, **overrides}, verbose=True)


def _pace(name: str, *, ours: azr.Run, baseline: azr.Run, note: str) -> Measurement:
    return Measurement(
        name,
        "steps an hour",
        ours=HOUR_SECONDS / _step_seconds(ours),
        baseline=HOUR_SECONDS / _step_seconds(baseline),
        note=note,
    )


def _prediction(name: str, overrides: Mapping[str, object], *, like: azr.Run, real: azr.Run) -> Measurement:
    """A plan that is fitted to the run `like`, against the `real` run with these overrides."""
    plan = azr.plan(SMALL_RUN, {**_COMMON, **overrides}, like=like)
    return Measurement(
        name, "s a step, predicted against real", ours=plan.step_seconds, baseline=_step_seconds(real)
    )


def _step_seconds(trained: azr.Run) -> float:
    """The mean time of a step, leaving out the first, in which the pipeline fills."""
    return fmean(step.seconds for step in trained.steps()[1:])
