"""1,000 steps at the paper's batch size, with short responses: late steps against early ones."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean
from unittest.mock import patch

import sandbox
from bench.replayed_run import replayed
from bench.timing import Result

# The buffers are full by step 256.
_EARLY = slice(300, 400)
_LATE = slice(890, 990)


async def _no_job(*_: object, **__: object) -> sandbox.Result:
    """Jobs would double the time, and the sandbox has a soak test of its own."""
    return sandbox.Result(sandbox.Status.OK, "[0, 3]", [0, 3])


def run() -> Iterator[Result]:
    settings = "steps=1000", "selfplay.induction_inputs=2", "selfplay.probes=1"
    with replayed(40, *settings) as long, patch.object(sandbox.Sandbox, "run", _no_job):
        long.train()
    steps = [
        (b.seconds - a.seconds, b.cpu_seconds - a.cpu_seconds, b.resident_gb) for a, b in pairwise(long.marks)
    ]
    for column, (name, unit) in enumerate(
        (("time", "s a step"), ("cpu", "CPU-seconds a step"), ("memory", "GB"))
    ):
        late, early = (fmean(step[column] for step in steps[span]) for span in (_LATE, _EARLY))
        yield Result(f"endurance-{name}", f"{unit}, late against early", late, early)
