"""Times the sides of a benchmark in turns, so that all meet the same machine."""

import ctypes
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median

import msgspec
from msgspec.structs import replace

from engine.node.gpus import visible_gpus
from engine.node.precision import fastest_precision

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_PRECISION = fastest_precision([])
HOUR_SECONDS = 3600

# Does one round of a side's work, and returns how many units that was.
Work = Callable[[], float]


def _hardware() -> str:
    model_line = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model_line[1] if model_line else os.uname().machine
    cores = len(os.sched_getaffinity(0))
    gpus = [gpu.name for gpu in visible_gpus()]
    return ", ".join([f"{cores} x {cpu}", *gpus])


class Measurement(msgspec.Struct):
    """One line of a benchmark's output: azr's figure beside a baseline, both in `unit`."""

    name: str
    unit: str
    ours: float
    baseline: float  # a peer's figure or, where there is no peer, the target
    ratio: float = 0.0
    spread: float | None = None  # of the side whose rounds differ more
    peak_gb: tuple[float, float] | None = None  # the process's memory in our rounds, and in the baseline's
    note: str = ""
    hardware: str = msgspec.field(default_factory=_hardware)

    def __post_init__(self) -> None:
        self.ratio = self.ours / self.baseline

    def line(self) -> str:
        parts = [
            f"{self.name:<24}{self.ours:10,.2f} against {self.baseline:10,.2f} {self.unit}",
            f"{self.ratio:.2f}x",
        ]
        if self.spread is not None:
            parts.append(f"spread {self.spread:.0%}")
        if self.peak_gb:
            ours, baseline = self.peak_gb
            parts.append(f"peak {ours:.2f} and {baseline:.2f} GB")
        if self.note:
            parts.append(self.note)
        return "  ".join(parts)


class Side(msgspec.Struct):
    """What was seen of one side of a comparison."""

    rates: list[float] = []  # units a second, in each round
    peak_gb: float = 0.0


def compare(name: str, unit: str, *, ours: Work, baseline: Work, rounds: int) -> Measurement:
    """Times two sides in turns, and gives their median rates."""
    seen = take_turns({"ours": ours, "baseline": baseline}, rounds=rounds)
    return versus(name, unit, ours=seen["ours"], baseline=seen["baseline"])


def take_turns(sides: Mapping[str, Work], *, rounds: int) -> dict[str, Side]:
    """Times each side once in every round, after a round that warms them all up."""
    for work in sides.values():
        work()
    seen = {name: Side() for name in sides}
    for _ in range(rounds):
        for name, work in sides.items():
            _reset_peak()
            start = time.perf_counter()
            units = work()
            seconds = time.perf_counter() - start
            side = seen[name]
            side.rates.append(units / seconds)
            side.peak_gb = max(side.peak_gb, peak_gb())
    return seen


def versus(name: str, unit: str, *, ours: Side, baseline: Side, note: str = "") -> Measurement:
    """The median rates of two sides that have been timed."""
    return Measurement(
        name,
        unit,
        ours=median(ours.rates),
        baseline=median(baseline.rates),
        spread=max(spread(ours.rates), spread(baseline.rates)),
        peak_gb=(ours.peak_gb, baseline.peak_gb) if ours.peak_gb else None,
        note=note,
    )


def spread(values: Sequence[float]) -> float:
    """The range of the values, as a share of their median."""
    return (max(values) - min(values)) / median(values)


def median_of(rounds: Sequence[Measurement]) -> Measurement:
    """One figure from several runs of a benchmark, with the spread of its ratio."""
    ordered = sorted(rounds, key=lambda measurement: measurement.ratio)
    return replace(ordered[len(ordered) // 2], spread=spread([measurement.ratio for measurement in rounds]))


def use_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def growth_gb(work: Work) -> float:
    """How far memory rises in one round. Freed memory is handed back first, which would slow a timed one."""
    ctypes.CDLL(None).malloc_trim(0)
    _reset_peak()
    before = resident_gb()
    work()
    return peak_gb() - before


def resident_gb() -> float:
    """This process's memory now."""
    return _status_gb("VmRSS")


def peak_gb() -> float:
    """This process's most memory, since it started or since its latest round did."""
    return _status_gb("VmHWM")


def _reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _status_gb(field: str) -> float:
    _, _, rest = Path("/proc/self/status").read_text().partition(f"{field}:")
    kibibytes = int(rest.split()[0])
    return kibibytes * 1024 / 1e9
