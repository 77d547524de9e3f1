"""Real runs of `small_run.toml`, and their pace."""

from collections.abc import Mapping
from itertools import batched
from pathlib import Path
from statistics import fmean

import azr
from bench.timing import HOUR_SECONDS, Measurement, spread
from engine.cli import tune_garbage_collector

SMALL_RUN = Path(__file__).with_name("small_run.toml")
# A model that does not move makes the same work at every step.
_COMMON = {"learner.learning_rate": 0, "metrics.port": 0, "device": "cpu", "steps": 9}
_WAVE = 2  # Steps end in waves of max_lag + 1.


def train(path: Path, overrides: Mapping[str, object]) -> azr.Run:
    train = azr.train  # loaded now, so that its modules are frozen too
    tune_garbage_collector()
    return train(SMALL_RUN, path, {**_COMMON, **overrides}, verbose=True)


def pace(name: str, *, ours: azr.Run, baseline: azr.Run, note: str) -> Measurement:
    return Measurement(
        name,
        "steps an hour",
        ours=HOUR_SECONDS / fmean(_step_seconds(ours)),
        baseline=HOUR_SECONDS / fmean(_step_seconds(baseline)),
        spread=max(spread(_step_seconds(trained)) for trained in (ours, baseline)),
        note=note,
    )


def prediction(name: str, overrides: Mapping[str, object], *, like: azr.Run, real: azr.Run) -> Measurement:
    """A plan that is fitted to the run `like`, against the `real` run with these overrides."""
    plan = azr.plan(SMALL_RUN, {**_COMMON, **overrides}, like=like)
    seconds = _step_seconds(real)
    unit = "s a step, predicted against real"
    return Measurement(name, unit, ours=plan.step_seconds, baseline=fmean(seconds), spread=spread(seconds))


def _step_seconds(trained: azr.Run) -> list[float]:
    """The mean time of a step in each wave. The first fills the pipeline, and the last step drains it."""
    seconds = [step.seconds for step in trained.steps()[_WAVE:-1]]
    return list(map(fmean, batched(seconds, _WAVE, strict=True)))
