"""Times the sides of a benchmark in turns, so that all meet the same machine."""

import ctypes
import os
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec

from engine.node.gpus import visible_gpus
from engine.node.precision import fastest_precision

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_PRECISION = fastest_precision([])


def _hardware() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} x {cpu[1] if cpu else os.uname().machine}"
    return ", ".join([cores, *(gpu.name for gpu in visible_gpus())])


class Result(msgspec.Struct):
    """Medians in `unit`. Where there is no peer, `baseline` is the target.

    `spread` is the wider side's (largest - smallest) / median, and `peak_gb` the process's memory in each
    side's rounds.
    """

    name: str
    unit: str
    ours: float
    baseline: float
    ratio: float = 0.0
    spread: float | None = None
    peak_gb: tuple[float, float] | None = None
    note: str = ""
    hardware: str = msgspec.field(default_factory=_hardware)

    def __post_init__(self) -> None:
        self.ratio = self.ours / self.baseline

    def line(self) -> str:
        spread = f"  spread {self.spread:.0%}" if self.spread is not None else ""
        peak = f"  peak {self.peak_gb[0]:.2f} and {self.peak_gb[1]:.2f} GB" if self.peak_gb else ""
        figures = f"{self.ours:10,.2f} against {self.baseline:10,.2f} {self.unit}  {self.ratio:.2f}x"
        return f"{self.name:<24}{figures}{spread}{peak}  {self.note}".rstrip()


class Side(msgspec.Struct):
    rates: list[float] = []
    peak: float = 0.0


def take_turns(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Side]:
    """Each side does one round of work and returns how many units it did. A first round warms all up."""
    seen = {name: Side() for name in sides}
    for number in range(1 + rounds):
        for name, work in sides.items():
            _reset_peak()
            start = time.perf_counter()
            rate = work() / (time.perf_counter() - start)
            if number:
                seen[name].rates.append(rate)
                seen[name].peak = max(seen[name].peak, status_gb("VmHWM"))
    return seen


def growth_gb(work: Callable[[], object]) -> float:
    """How far memory rises in one round. Freed memory is handed back first, which would slow a timed one."""
    ctypes.CDLL(None).malloc_trim(0)
    _reset_peak()
    before = status_gb("VmRSS")
    work()
    return status_gb("VmHWM") - before


def _reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def versus(name: str, unit: str, ours: Side, baseline: Side, note: str = "") -> Result:
    medians = statistics.median(ours.rates), statistics.median(baseline.rates)
    peaks = (ours.peak, baseline.peak) if ours.peak else None
    return Result(
        name, unit, *medians, spread=max(spread(ours.rates), spread(baseline.rates)), peak_gb=peaks, note=note
    )


def compare(
    name: str, unit: str, ours: Callable[[], float], baseline: Callable[[], float], rounds: int = 5
) -> Result:
    seen = take_turns({"ours": ours, "baseline": baseline}, rounds)
    return versus(name, unit, seen["ours"], seen["baseline"])


def spread(values: Sequence[float]) -> float:
    return (max(values) - min(values)) / statistics.median(values)


def use_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def status_gb(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e9
