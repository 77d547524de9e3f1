"""The engine's own cost: tokens for each second of its CPU time, stalls of its loop, and its monitoring."""

import os
import time
from collections.abc import Callable, Iterator
from statistics import quantiles
from unittest.mock import patch

from prometheus_client import generate_latest

from azr import open_run
from bench.replayed_run import ReplayedRun, replayed
from bench.timing import Measurement, median_of
from engine.model.folder import fetch_shape
from engine.model.memory import checkpoint_bytes
from engine.runtime import recorder
from engine.selfplay.oversight import Screen
from engine.store import checksums
from engine.store.run_dir import RunDir
from engine.store.summary import summarize

_ROUNDS = 3
_STEPS = 6
_MEAN_TOKENS = 1000
_STEP_RESPONSES = 1728
_SEEDING_RESPONSES = 192
_SCRAPE_INTERVAL_SECONDS = 10
_CHECKSUM_BYTES = 1 << 28


class CpuStopwatch:
    """Adds up the CPU time of the calls that it wraps, on whichever thread makes them."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def wrap[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        def timed(*arguments: P.args, **options: P.kwargs) -> R:
            start = time.thread_time()
            result = function(*arguments, **options)
            self.seconds += time.thread_time() - start
            return result

        return timed


def run() -> Iterator[Measurement]:
    rounds = [list(_one_round()) for _ in range(_ROUNDS)]
    return map(median_of, zip(*rounds, strict=True))


def _one_round() -> Iterator[Measurement]:
    monitoring = CpuStopwatch()
    storing = CpuStopwatch()
    matches = Screen.matches

    def all_matches(screen: Screen, text: str) -> list[tuple[str, str]]:
        return list(matches(screen, text))  # A generator does its work only as it is read.

    with (
        patch.object(recorder, "summarize", monitoring.wrap(summarize)),
        patch.object(Screen, "matches", monitoring.wrap(all_matches)),
        patch.object(RunDir, "record", storing.wrap(RunDir.record)),
        replayed({"steps": _STEPS}, mean_tokens=_MEAN_TOKENS) as paper,
    ):
        measurements = [_throughput(paper), _stall(paper), _monitoring(paper, monitoring.seconds)]
        measurements += [_store(paper, storing.seconds), _checksums(paper)]
    yield from measurements
    yield Measurement(
        "engine-scaling",
        "CPU-seconds at ten times the batch",
        ours=_cpu_seconds(batch_size=160),
        baseline=_cpu_seconds(batch_size=16),
        note="target: 11x at most",
    )


def _throughput(paper: ReplayedRun) -> Measurement:
    tokens = paper.metrics.activity.tokens
    responses = _STEPS * _STEP_RESPONSES + _SEEDING_RESPONSES
    return Measurement(
        "engine",
        "tokens a CPU-second",
        ours=tokens / paper.cpu_seconds,
        baseline=500_000,
        note=f"{tokens / responses:,.0f} tokens a response",
    )


def _stall(paper: ReplayedRun) -> Measurement:
    percentiles = quantiles(paper.stalls, n=100)
    return Measurement(
        "engine-stall",
        "ms at the 99th percentile",
        ours=1000 * percentiles[-1],
        baseline=50,
        note=f"longest {1000 * max(paper.stalls):.0f} ms",
    )


def _monitoring(paper: ReplayedRun, spent_seconds: float) -> Measurement:
    """The share of time that goes to scrapes, and to summaries and screening, which took `spent_seconds`."""
    scrape = CpuStopwatch()
    scrape.wrap(generate_latest)(paper.metrics)
    share = spent_seconds / paper.seconds + scrape.seconds / _SCRAPE_INTERVAL_SECONDS
    return Measurement(
        "monitoring",
        "% of step time",
        ours=100 * share,
        baseline=2,
        note=f"{1000 * spent_seconds / _STEPS:.0f} ms of a {paper.seconds / _STEPS:.1f} s step",
    )


def _store(paper: ReplayedRun, spent_seconds: float) -> Measurement:
    note = f"{1000 * spent_seconds / _STEPS:.0f} ms a step"
    return Measurement("store", "% of step time", 100 * spent_seconds / paper.seconds, baseline=2, note=note)


def _checksums(paper: ReplayedRun) -> Measurement:
    """The share of time that the checksums of this model's checkpoints take, at the default interval."""
    file = paper.path / "sample"
    file.write_bytes(os.urandom(_CHECKSUM_BYTES))
    start = time.process_time()
    checksums.write(paper.path, [file])
    rate = _CHECKSUM_BYTES / (time.process_time() - start)
    config = open_run(paper.path).config
    seconds_a_step = checkpoint_bytes(fetch_shape(config.model), config) / rate / config.checkpoint.every
    share = seconds_a_step * _STEPS / paper.seconds
    return Measurement("checksums", "% of step time", 100 * share, baseline=2, note=f"{rate / 1e9:.1f} GB/s")


def _cpu_seconds(*, batch_size: int) -> float:
    with replayed({"steps": 3, "selfplay.batch_size": batch_size}, mean_tokens=_MEAN_TOKENS) as sized:
        return sized.cpu_seconds
