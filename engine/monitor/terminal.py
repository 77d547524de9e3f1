"""A line for each step and, on a terminal, a live view beneath them."""

import sys
import time
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Self, TextIO, cast

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from engine.evaluation.result import SuiteScore
from engine.monitor.lines import gain_line, printable, step_line
from engine.monitor.output import Output
from engine.store.records import StepSummary
from engine.support.activity import Activity
from engine.support.log import Event

_RECENT_STEPS = 10  # whose pace the time left is reckoned from


class Terminal:
    """Prints a run's progress, unless it is `quiet`."""

    def __init__(self, steps: int, activity: Activity, quiet: bool) -> None:
        self._steps = steps
        self._activity = activity
        self._start = time.monotonic()
        self._recent: deque[StepSummary] = deque(maxlen=_RECENT_STEPS)
        self._last_step_time = self._start
        self._output = Output(sys.stdout)
        self._console = Console(
            file=cast(TextIO, self._output), markup=False, highlight=False, emoji=False, quiet=quiet
        )
        self._is_live = self._console.is_terminal and not quiet
        self._live = Live(
            console=self._console, get_renderable=self.view, refresh_per_second=2, transient=True
        )

    def __enter__(self) -> Self:
        self._output.start()
        if self._is_live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        self._output.finish()

    @property
    def is_closed(self) -> bool:
        """Whether nobody reads it any longer."""
        return self._output.is_broken

    def show_step(self, summary: StepSummary) -> None:
        self._recent.append(summary)
        self._last_step_time = time.monotonic()
        line = step_line(summary)
        if not self._is_live:  # A file has no live view, so its lines carry the view's figures.
            line = "  ".join([line, *self._health(), *self._figures()])
        self._print(line)

    def show_gains(self, scores: Sequence[SuiteScore]) -> None:
        for score in scores:
            if score.gain is not None:
                self._print(gain_line(score))

    def show_event(self, event: Event) -> None:
        if event.level != "debug" and event.name != "step":
            details = [f"{key}={value}" for key, value in event.details.items()]
            self._print("  ".join([event.name, *details]))

    def view(self) -> RenderableType:
        """The live view: a bar, and the latest figures beneath it."""
        activity = self._activity
        limit = f"limited by {activity.bottleneck()}" if activity.stage == "training" else ""
        bar = Table.grid(padding=(0, 2))
        bar.add_row(
            Text(self._elapsed(), "dim"),
            activity.stage,
            ProgressBar(self._steps, activity.steps_done, width=16),
            f"{activity.steps_done}/{self._steps}",
            f"{activity.episodes_open} episodes open",
            Text(limit, "dim"),
        )
        indent = " " * len(self._elapsed())
        rows = [self._health(), self._figures()]
        return Group(bar, *(Text("  ".join([indent, *row]), "dim") for row in rows if row))

    def _health(self) -> list[str]:
        """The shares that show a collapse, of those that the last step could measure."""
        if not self._recent:
            return []
        step = self._recent[-1]
        shares = {
            "learnable": step.learnable_share,
            "distinct": step.distinct_share,
            "ignore input": step.ignores_input_share,
        }
        return [f"{name} {share:.0%}" for name, share in shares.items() if share is not None]

    def _figures(self) -> list[str]:
        rate = f"{self._activity.token_rate():,.0f} tokens/s"
        recent = list(self._recent)
        if not recent:
            return [rate]
        latest = recent[-1]
        pace = fmean(summary.seconds for summary in recent)
        under_way = min(pace, time.monotonic() - self._last_step_time)
        left = max(0, pace * (self._steps - latest.step - 1) - under_way)
        return [
            f"malformed {fmean(latest.malformed.values()):.0%}",
            f"truncated {fmean(latest.truncated.values()):.0%}",
            rate,
            f"{_clock(left)} left",
        ]

    def _print(self, line: str) -> None:
        self._console.print(Text.assemble((self._elapsed(), "dim"), "  ", printable(line)), soft_wrap=True)

    def _elapsed(self) -> str:
        return _clock(time.monotonic() - self._start)


def _clock(duration: float) -> str:
    minutes, seconds = divmod(int(duration), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"
