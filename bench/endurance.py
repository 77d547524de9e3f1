"""1,000 steps at the paper's batch size, with short responses: late steps against early ones."""

from collections.abc import Iterator
from itertools import batched, pairwise
from statistics import fmean
from unittest.mock import patch

import sandbox
from bench.replayed_run import replayed
from bench.timing import Measurement, spread

_SETTINGS: dict[str, object] = {
    "steps": 1000,
    "selfplay.induction_inputs": 2,
    "selfplay.probes": 1,
    "rewards.trivial": -0.5,
}
# The buffers are full by step 256.
_EARLY = slice(300, 400)
_LATE = slice(890, 990)


def run() -> Iterator[Measurement]:
    with patch.object(sandbox.Sandbox, "run", _skip_job), replayed(_SETTINGS, mean_tokens=40) as long:
        steps = list(pairwise(long.marks))
    seconds = [end.seconds - start.seconds for start, end in steps]
    cpu_seconds = [end.cpu_seconds - start.cpu_seconds for start, end in steps]
    memory = [end.resident_gb for _, end in steps]
    yield _late_against_early("time", "s a step", seconds)
    yield _late_against_early("cpu", "CPU-seconds a step", cpu_seconds)
    yield _late_against_early("memory", "GB", memory)


async def _skip_job(*_: object, **__: object) -> sandbox.Result:
    """Stands in for `Sandbox.run`. Jobs would double the time, and the sandbox has a soak test of its own."""
    return sandbox.Result(sandbox.Status.OK, text="[0, 3]", value=[0, 3])


def _late_against_early(name: str, unit: str, by_step: list[float]) -> Measurement:
    """The spread is that of the means of 25 steps."""
    late = fmean(by_step[_LATE])
    early = fmean(by_step[_EARLY])
    widest = max(
        spread(list(map(fmean, batched(by_step[part], 25, strict=True)))) for part in (_EARLY, _LATE)
    )
    unit = f"{unit}, late against early"
    return Measurement(f"endurance-{name}", unit, ours=late, baseline=early, spread=widest)
