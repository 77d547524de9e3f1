"""Real runs on this machine: turns against a split, and `azr plan`, fitted to the split, against the turns.

With SGLANG_PYTHON set, the sampler is the real SGLang server and the learner has two ranks.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import azr
from bench.timing import HOUR_SECONDS, SMALL_RUN, Measurement

# A model that does not move makes the same work at every step.
_COMMON: dict[str, object] = {
    "learner.learning_rate": 0,
    "metrics.port": 0,
    "device": "cpu",
    "steps": 9,
    "seed": 1,
    "selfplay.batch_size": 5,
    "selfplay.seed_rounds": 1,
}


def run() -> Iterator[Measurement]:
    settings = _COMMON.copy()
    if python := os.environ.get("SGLANG_PYTHON"):
        settings |= {"sampler.backend": "sglang", "sampler.python": python, "learner.ranks": 2}
    in_turns = settings | {"placement": "turns"}
    with tempfile.TemporaryDirectory() as folder:
        split = azr.train(SMALL_RUN, Path(folder) / "split", settings, verbose=True)
        turns = azr.train(SMALL_RUN, Path(folder) / "turns", in_turns, verbose=True)
        yield Measurement(
            "turns",
            "steps an hour",
            ours=HOUR_SECONDS / _step_seconds(turns),
            baseline=HOUR_SECONDS / _step_seconds(split),
            note=f"against a split, on {turns.config.sampler.backend}",
        )
        yield Measurement(
            "plan-turns",
            "s a step, predicted against real",
            ours=azr.plan(SMALL_RUN, in_turns, like=split).step_seconds,
            baseline=_step_seconds(turns),
        )


def _step_seconds(trained: azr.Run) -> float:
    """The mean time of a step over whole waves of two, after the first wave and before the last step."""
    return fmean(step.seconds for step in trained.steps()[2:-1])
