"""All the views of a live run, behind the few calls that tell them what has happened."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from engine.config import Config
from engine.evaluation.result import SuiteScore
from engine.monitor.endpoint import serve_metrics
from engine.monitor.logs import open_log
from engine.monitor.metrics import Metrics
from engine.monitor.terminal import Terminal
from engine.monitor.trackers import Track, open_trackers
from engine.store.records import FlagRecord, StepSummary
from engine.support import log


@dataclass
class Monitor:
    """Made by `open_monitor`. `url` is that of the metrics."""

    url: str
    metrics: Metrics
    track: Track
    terminal: Terminal

    def step_finished(self, summary: StepSummary) -> None:
        figures = msgspec.to_builtins(summary)
        self.metrics.observe(summary)
        self.track(summary.step, figures)
        self.terminal.show_step(summary)
        log.info("step", **figures)

    def evaluated(self, version: int, scores: Sequence[SuiteScore]) -> None:
        passed = {score.suite: score.pass_at[1] for score in scores}
        self.metrics.scores |= {suite: percent / 100 for suite, percent in passed.items()}
        self.track(version, {"evaluation": passed})
        log.info("evaluated", version=version, **passed)
        self.terminal.show_gains(scores)

    def flagged(self, flags: Iterable[FlagRecord]) -> None:
        for flag in flags:
            self.metrics.flags[flag.category] += 1
            details = msgspec.structs.asdict(flag)
            del details["text"]
            log.debug("flagged", **details)


@contextmanager
def open_monitor(
    config: Config, run: Path, metrics: Metrics, *, first_step: int, verbose: bool
) -> Iterator[Monitor]:
    """Opens the views, and listens to the log. Only if `verbose` does anything reach the terminal."""
    with ExitStack() as stack:
        url = stack.enter_context(serve_metrics(config.metrics, metrics))
        track = stack.enter_context(open_trackers(config, run, first_step))
        terminal = stack.enter_context(Terminal(config.steps, metrics.activity, quiet=not verbose))
        write = stack.enter_context(open_log(run / "logs/engine.jsonl"))

        def listen(event: log.Event) -> None:
            terminal.show_event(event)
            write(event)

        stack.enter_context(log.listening(listen))
        yield Monitor(url, metrics, track, terminal)
