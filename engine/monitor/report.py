"""`azr report`: one HTML page that needs nothing else. Model text reaches it only escaped."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, median

import jinja2
import msgspec
from plotly.offline import get_plotlyjs

from engine.config_file import values
from engine.errors import AzrError
from engine.monitor.charts import History, chart_sections, key_colours, smoothing_window
from engine.monitor.lines import printable
from engine.store import database
from engine.store.listing import as_record
from engine.store.records import TaskRecord
from engine.store.run import Run

_FLAGS_SHOWN = 20
_EXAMPLES_OF_A_KIND = 2
_LATE_STEPS = 5


class _ReportedRun:
    """What the page's template reads of one run."""

    def __init__(self, run: Run, name: str) -> None:
        self._run = run
        self.name = name
        self.config = run.config
        self.origin = run.origin
        self.history = History(name, run.steps(), run.evaluations())
        if not self.history.steps:
            raise AzrError(f"{run.path} has not finished a step yet.")
        counts = database.select(run.path, "SELECT category, count(*) AS n FROM flags GROUP BY 1")
        self.flag_counts = {row["category"]: row["n"] for row in counts}
        self.flags = run.flags(limit=_FLAGS_SHOWN)

    def tiles(self) -> dict[str, str]:
        """The headline figures, by their labels."""
        steps = self.history.steps
        token_rate = sum(step.sampled_tokens for step in steps) / sum(step.seconds for step in steps)
        late = steps[-_LATE_STEPS:]
        [(usual_limit, _)] = Counter(step.bottleneck for step in steps).most_common(1)
        return {
            "steps": f"{len(steps)} of {self.config.steps}",
            "median step": f"{median(step.seconds for step in steps):.1f} s",
            "sampled tokens/s": f"{token_rate:,.0f}",
            **self._gains(),
            "valid and new, lately": _mean_share(step.new_task_rate for step in late),
            "learnable, lately": _mean_share(step.learnable_share for step in late),
            "limited by": usual_limit,
            "flags": str(sum(self.flag_counts.values())),
        }

    def _gains(self) -> dict[str, str]:
        """Each whole suite's latest gain over the starting policy."""
        scores = {record.score.suite: record.score for record in self.history.evaluations}
        return {
            f"{suite}, from {score.baseline:.0f}% to {score.pass_at[1]:.0f}%": f"{score.gain:+.1f} points"
            for suite, score in scores.items()
            if score.gain is not None and ":" not in suite
        }

    def examples(self, late: bool) -> Iterator[TaskRecord]:
        """The first or the last new tasks of each kind."""
        order = "DESC" if late else "ASC"
        query = f"SELECT * FROM tasks WHERE new AND step >= 0 AND kind = ? ORDER BY step {order} LIMIT ?"
        for kind in self.history.steps[0].solve_rate:
            for row in database.select(self._run.path, query, kind, _EXAMPLES_OF_A_KIND):
                yield as_record("tasks", row)


def _mean_share(shares: Iterable[float | None]) -> str:
    measured = [share for share in shares if share is not None]
    return f"{fmean(measured):.0%}" if measured else "none"


def render_report(runs: Sequence[Run]) -> str:
    """The page about one run, or about several laid over each other."""
    names = Counter(run.name for run in runs)
    reported = [_ReportedRun(run, run.name if names[run.name] == 1 else str(run.path)) for run in runs]
    histories = [run.history for run in reported]
    jinja = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    jinja.filters["printable"] = printable
    return jinja.get_template("report.html.jinja").render(
        runs=reported,
        differences=_differences(reported),
        sections=msgspec.to_builtins(chart_sections(histories)),
        colours=key_colours(histories),
        window=smoothing_window(histories),
        plotly=get_plotlyjs(),
    )


def _differences(runs: Sequence[_ReportedRun]) -> dict[str, list[str]]:
    """Each setting on which the runs differ, with every run's value."""
    settings = [values(run.config) for run in runs]
    for own, run in zip(settings, runs, strict=True):
        own["started from"] = str(run.origin) if run.origin else None
    differences = {}
    for key in settings[0]:
        shown = [
            "unset" if own[key] is None else json.dumps(own[key], ensure_ascii=False) for own in settings
        ]
        if len(set(shown)) > 1:
            differences[key] = shown
    return differences
