"""The engine's own cost: tokens for each second of its CPU time, stalls of its loop, and its monitoring."""

import time
from collections.abc import Callable, Iterator
from statistics import quantiles
from typing import Any
from unittest.mock import patch

from prometheus_client import generate_latest

from bench.replayed_run import ReplayedRun, replayed
from bench.timing import Result
from engine.runtime import recorder
from engine.store.summary import summarize

_SCRAPE_SECONDS = 10


def run() -> Iterator[Result]:
    spent: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            start = time.thread_time()
            result = function(*arguments)
            spent.append(time.thread_time() - start)
            return result

        return call

    with replayed(1000, "steps=6") as paper, patch.object(recorder, "summarize", timed(summarize)):
        with patch.object(paper.given.screen, "flags", timed(paper.given.screen.flags)):
            cpu, seconds = _train(paper)
        per_step = sum(spent) / 6
        timed(generate_latest)(paper.metrics)
    tokens = paper.activity.tokens
    note = f"{tokens / (6 * 1728 + 192):,.0f} tokens a response"
    yield Result("engine", "tokens a CPU-second", tokens / cpu, 500_000, note=note)
    worst = f"longest {1000 * max(paper.stalls):.0f} ms"
    yield Result(
        "engine-stall", "ms at the 99th percentile", 1000 * quantiles(paper.stalls, n=100)[-1], 50, note=worst
    )
    share = 100 * (per_step / (seconds / 6) + spent[-1] / _SCRAPE_SECONDS)
    yield Result(
        "monitoring",
        "% of step time",
        share,
        2,
        note=f"{1000 * per_step:.0f} ms of a {seconds / 6:.1f} s step",
    )

    costs = []
    for size in (160, 16):
        with replayed(1000, "steps=3", f"selfplay.batch_size={size}") as sized:
            costs.append(_train(sized)[0])
    yield Result(
        "engine-scaling", "CPU-seconds at ten times the batch", costs[0], costs[1], note="target: 11x at most"
    )


def _train(run: ReplayedRun) -> tuple[float, float]:
    cpu = time.process_time()
    start = time.perf_counter()
    run.train()
    return time.process_time() - cpu, time.perf_counter() - start
