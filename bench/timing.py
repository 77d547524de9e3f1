"""Times two sides of a benchmark in turns, so that both meet the same machine."""

import statistics
import time
from collections.abc import Callable

import msgspec


class Comparison(msgspec.Struct):
    """Median rates in `unit`. `spread` is the wider side's (largest - smallest) / median."""

    name: str
    unit: str
    ours: float
    baseline: float
    ratio: float
    spread: float


def compare(
    name: str, unit: str, ours: Callable[[], int], baseline: Callable[[], int], rounds: int = 5
) -> Comparison:
    """Each side does one round of work and returns how many units it did. A first round warms both up."""
    rates: tuple[list[float], list[float]] = ([], [])
    for _ in range(1 + rounds):
        for side, seen in zip((ours, baseline), rates, strict=True):
            start = time.perf_counter()
            done = side()
            seen.append(done / (time.perf_counter() - start))
    timed = [seen[1:] for seen in rates]
    fast, slow = map(statistics.median, timed)
    spread = max((max(seen) - min(seen)) / statistics.median(seen) for seen in timed)
    return Comparison(name, unit, fast, slow, fast / slow, spread)
