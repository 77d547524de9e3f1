"""1,000 steps at the paper's batch size, with short responses: late steps against early ones."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from bench.replayed_run import replayed
from bench.timing import Result

# The buffers are full by step 256.
_EARLY, _LATE = slice(300, 400), slice(890, 990)


def run() -> Iterator[Result]:
    with replayed(
        40, "steps=1000", "selfplay.induction_inputs=2", "selfplay.probes=1", parameter="row"
    ) as long:
        long.train()
    steps = [
        (b.seconds - a.seconds, b.cpu_seconds - a.cpu_seconds, b.resident_gb) for a, b in pairwise(long.marks)
    ]
    for column, (name, unit) in enumerate(
        (("time", "s a step"), ("cpu", "CPU-seconds a step"), ("memory", "GB"))
    ):
        late, early = (median(step[column] for step in steps[span]) for span in (_LATE, _EARLY))
        yield Result(f"endurance-{name}", f"{unit}, late against early", late, early)
