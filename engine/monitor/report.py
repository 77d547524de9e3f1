"""`azr report`: one HTML page that needs nothing else. Model text reaches it only escaped."""

import html
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from engine.errors import AzrError
from engine.monitor.lines import printable
from engine.store import database
from engine.store.listing import list_rows

Summary = dict[str, Any]
_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777")
_FLAGS_SHOWN = 20
_EXAMPLES_OF_A_KIND = 2


def _role(field: str, role: str) -> Callable[[Summary], dict[str, float]]:
    return lambda step: {name.split("/")[0]: v for name, v in step[field].items() if name.endswith(role)}


# section: title, tick format, and a step's values by the name of their line
_CURVES: dict[str, list[tuple[str, str, Callable[[Summary], dict[str, float]]]]] = {
    "Learning": [
        ("Valid proposals", ".0%", lambda step: step["valid"]),
        ("Valid and new proposals", ".0%", lambda step: {"all": step["new_task_rate"]}),
        ("Solve rate", ".0%", lambda step: step["solve_rate"]),
        ("Proposer's reward", "", _role("reward", "propose")),
        ("Solver's reward", "", _role("reward", "solve")),
        ("Proposer's entropy", "", _role("entropy", "propose")),
    ],
    "Curriculum": [
        ("Program complexity", "", lambda step: step["complexity"]),
        ("Edit distance from the references", "", lambda step: step["edit_distance"]),
        ("Tokens in a solution", "", _role("response_tokens", "solve")),
    ],
    "Time": [
        ("Seconds in a step", "", lambda step: {"all": step["seconds"]}),
        ("Logprob mismatch", "", lambda step: {"all": fmean(step["mismatch"].values())}),
        ("Fresh mismatch", "", lambda step: {"all": step.get("fresh_mismatch")}),
    ],
}


class _Run:
    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.steps = database.read_steps(path)
        self.settings = database.read_settings(path)
        if not self.steps:
            raise AzrError(f"{path} has not finished a step yet.")
        self.seconds = sum(step["seconds"] for step in self.steps)
        counts = database.select(path, "SELECT category, count(*) AS n FROM flags GROUP BY 1")
        self.flag_counts = {row["category"]: row["n"] for row in counts}
        self.flags = list(islice(list_rows(path, "flags"), _FLAGS_SHOWN))
        self.evaluations = database.select(path, "SELECT * FROM evaluations ORDER BY step")

    def tiles(self) -> dict[str, str]:
        steps = self.steps
        return {
            "steps": f"{len(steps)} of {self.settings['steps']}",
            "median step": f"{median(step['seconds'] for step in steps):.1f} s",
            "sampled tokens/s": f"{sum(step['sampled_tokens'] for step in steps) / self.seconds:,.0f}",
            "valid and new, lately": f"{fmean(step['new_task_rate'] or 0 for step in steps[-5:]):.0%}",
            "limited by": Counter(step["bottleneck"] for step in steps).most_common(1)[0][0],
            "flags": str(sum(self.flag_counts.values())),
        }

    def examples(self, late: bool) -> Iterator[dict[str, Any]]:
        """The first or the last new tasks of each kind."""
        order = "DESC" if late else "ASC"
        query = f"SELECT * FROM tasks WHERE new AND step >= 0 AND kind = ? ORDER BY step {order} LIMIT ?"
        for kind in self.steps[0]["solve_rate"]:
            for row in database.select(self.path, query, kind, _EXAMPLES_OF_A_KIND):
                yield row | {"calls": zip(json.loads(row["inputs"]), json.loads(row["outputs"]), strict=True)}


def render_report(paths: Sequence[Path]) -> str:
    names = [path.resolve().name for path in paths]
    runs = [
        _Run(path, name if names.count(name) == 1 else str(path))
        for path, name in zip(paths, names, strict=True)
    ]
    kinds = [*runs[0].steps[0]["solve_rate"]]
    colours = dict(zip([run.name for run in runs] if runs[1:] else kinds, cycle(_COLOURS), strict=False))
    sections = {
        section: [chart for curve in curves if (chart := _curve(runs, colours, *curve))["traces"]]
        for section, curves in _CURVES.items()
    }
    sections["Time"].insert(1, _time_chart(runs))
    if any(run.evaluations for run in runs):
        sections["Learning"].insert(0, _evaluation_chart(runs))
    jinja = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    jinja.filters["printable"] = printable
    template = jinja.get_template("report.html.jinja")
    return template.render(runs=runs, sections=sections, colours=colours, plotly=get_plotlyjs())


def _curve(
    runs: Sequence[_Run],
    colours: dict[str, str],
    title: str,
    ticks: str,
    read: Callable[[Summary], dict[str, float]],
) -> dict[str, Any]:
    """One run has a line for each kind. Runs that are laid over each other have one each, of the mean."""
    lines: dict[str, dict[int, float]] = {}
    for run in runs:
        for step in run.steps:
            values = {name: value for name, value in read(step).items() if value is not None}
            for name, value in (
                {run.name: fmean(values.values())} if runs[1:] and values else values
            ).items():
                lines.setdefault(name, {})[step["step"]] = value
    traces = [_line(name, points, colours.get(name, "#334155")) for name, points in lines.items()]
    return {"title": title, "ticks": ticks, "traces": traces, "legend": False}


def _evaluation_chart(runs: Sequence[_Run]) -> dict[str, Any]:
    lines: dict[str, dict[int, float]] = {}
    for run in runs:
        for row in run.evaluations:
            name = f"{run.name} {row['suite']}" if runs[1:] else row["suite"]
            lines.setdefault(name, {})[row["step"] + 1] = json.loads(row["scores"])["pass@1"] / 100
    traces = [
        _line(*line, colour) | {"mode": "lines+markers"}
        for line, colour in zip(lines.items(), cycle(_COLOURS))
    ]
    return {"title": "Evaluation, pass@1", "ticks": ".0%", "traces": traces, "legend": True}


def _time_chart(runs: Sequence[_Run]) -> dict[str, Any]:
    parts = list(runs[0].steps[0]["busy_seconds"])
    traces = []
    for run, colour in zip(runs, cycle(_COLOURS if runs[1:] else ["#334155"])):
        shares = [sum(step["busy_seconds"][part] for step in run.steps) / run.seconds for part in parts]
        traces.append(
            {
                "type": "bar",
                "name": html.escape(run.name),
                "x": parts,
                "y": shares,
                "marker": {"color": colour},
            }
        )
    return {
        "title": "Share of the time that each part was busy",
        "ticks": ".0%",
        "traces": traces,
        "legend": False,
    }


def _line(name: str, points: dict[int, float], colour: str) -> dict[str, Any]:
    style = {"mode": "lines" if len(points) > 1 else "markers", "line": {"color": colour, "width": 1.8}}
    return {"name": html.escape(name), "x": list(points), "y": list(points.values()), **style}
