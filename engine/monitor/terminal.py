"""A line for each step and, on a terminal, a live bar beneath them."""

import time
from typing import Any, Self

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from engine.monitor.lines import printable, step_line
from engine.support.activity import Activity, bottleneck


class Terminal:
    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._start = time.monotonic()
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._live = Live(
            console=self._console, get_renderable=self._bar, refresh_per_second=2, transient=True
        )

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, event: dict[str, Any]) -> None:
        name = event.pop("event")
        details = "  ".join(f"{key}={value}" for key, value in event.items())
        line = step_line(event) if name == "step" else f"{name}  {details}"
        self._console.print(Text.assemble((self._elapsed(), "dim"), "  ", printable(line)), soft_wrap=True)

    def _elapsed(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._start), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"

    def _bar(self) -> RenderableType:
        activity = self._activity
        bar = Table.grid(padding=(0, 2))
        bar.add_row(
            Text(self._elapsed(), "dim"),
            activity.stage,
            ProgressBar(activity.steps, activity.steps_done, width=16),
            f"{activity.steps_done}/{activity.steps}",
            f"{activity.episodes_open} episodes open",
            Text(f"limited by {bottleneck(activity.shares())}" * (activity.stage == "training"), "dim"),
        )
        return bar
