"""Real runs on this machine: turns against a split, and `azr plan`, fitted to the split, against the turns.

With SGLANG_PYTHON set, the sampler is the real SGLang server and the learner has two ranks.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.small_runs import pace, prediction, train
from bench.timing import Measurement

_SETTINGS: dict[str, object] = {"seed": 1, "selfplay.batch_size": 5, "selfplay.seed_rounds": 1}


def run() -> Iterator[Measurement]:
    settings = _SETTINGS.copy()
    if python := os.environ.get("SGLANG_PYTHON"):
        settings |= {"sampler.backend": "sglang", "sampler.python": python, "learner.ranks": 2}
    in_turns = settings | {"placement": "turns"}
    with tempfile.TemporaryDirectory() as folder:
        split = train(Path(folder) / "split", settings)
        turns = train(Path(folder) / "turns", in_turns)
        note = f"against a split, on {turns.config.sampler.backend}"
        yield pace("turns", ours=turns, baseline=split, note=note)
        yield prediction("plan-turns", in_turns, like=split, real=turns)
