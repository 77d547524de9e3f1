"""Real runs on this machine: azr against the paper's schedule and no lag, and `azr plan` against them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from bench.small_runs import pace, prediction, train
from bench.synchronous import Synchronous
from bench.timing import Measurement
from sandbox import usable_cores

_NO_LAG = {"max_lag": 0}
_ALL_CORES = {"sampler.threads": usable_cores(), "learner.threads": usable_cores()}
_OTHER_WORK = {"selfplay.batch_size": 4, "selfplay.probes": 8, "selfplay.solver_samples": 4}


def run() -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lagged = train(folder / "lagged", {})
        with patch("engine.runtime.training.Schedule", Synchronous):
            paper = train(folder / "paper", _NO_LAG | _ALL_CORES)
        yield pace("schedule", ours=lagged, baseline=paper, note="against the paper's schedule")
        on_policy = train(folder / "on-policy", _NO_LAG)
        yield pace("schedule-lag", ours=lagged, baseline=on_policy, note="against max_lag = 0")
        yield prediction("plan-no-lag", _NO_LAG, like=lagged, real=on_policy)
        other_work = train(folder / "other", _OTHER_WORK)
        yield prediction("plan-other-work", _OTHER_WORK, like=lagged, real=other_work)
