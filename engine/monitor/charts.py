"""The report's charts, as Plotly's traces."""

import html
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from statistics import fmean
from typing import Any, NamedTuple

from msgspec import Struct

from engine.store.records import ByBatch, EvaluationRecord, StepSummary

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777")
_GREY = "#334155"
_DASHES = ("solid", "dash", "dot", "dashdot")
_PERCENT = ".0%"
_ALL = "all"  # names the only line of a figure that is not by kind

# A figure's value at each step.
_Points = dict[int, float]


class History(Struct):
    """What the charts show of one run."""

    name: str
    steps: list[StepSummary]
    evaluations: list[EvaluationRecord]


class Chart(Struct):
    title: str
    ticks: str  # the format of the y axis
    traces: list[dict[str, Any]]
    legend: bool = False


class _Curve(NamedTuple):
    """A figure to chart. `read` gives a step's values by kind or, if it is a `breakdown`, by its parts."""

    title: str
    read: Callable[[StepSummary], Mapping[str, float | None]]
    ticks: str = ""
    breakdown: bool = False


def _of_role(by_batch: ByBatch, role: str) -> dict[str, float]:
    suffix = f"/{role}"
    return {batch.removesuffix(suffix): value for batch, value in by_batch.items() if batch.endswith(suffix)}


def _over_kinds(counts: Mapping[str, Mapping[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts.values()), Counter[str]())


def _rejections(step: StepSummary) -> dict[str, float]:
    """The share of all proposals that each reason rejected."""
    rejected = _over_kinds(step.rejections)
    invalid_share = 1 - (step.valid_rate or 0)
    return {reason: invalid_share * count / rejected.total() for reason, count in rejected.items()}


def _learnability(step: StepSummary) -> dict[str, float]:
    """The share of valid tasks in each band."""
    tasks = _over_kinds(step.learnability)
    return {band: count / tasks.total() for band, count in tasks.items()}


_SECTIONS = {
    "Learning": [
        _Curve("Valid proposals", lambda step: step.valid, _PERCENT),
        _Curve("Valid and new proposals", lambda step: {_ALL: step.new_task_rate}, _PERCENT),
        _Curve("Solve rate", lambda step: step.solve_rate, _PERCENT),
        _Curve("Proposer's reward", lambda step: _of_role(step.reward, "propose")),
        _Curve("Solver's reward", lambda step: _of_role(step.reward, "solve")),
        _Curve("Proposer's entropy", lambda step: _of_role(step.entropy, "propose")),
    ],
    "Collapse": [
        _Curve("Learnable tasks", lambda step: {_ALL: step.learnable_share}, _PERCENT),
        _Curve("Programs of distinct structure", lambda step: {_ALL: step.distinct_share}, _PERCENT),
        _Curve("Programs that ignore their input", lambda step: {_ALL: step.ignores_input_share}, _PERCENT),
    ],
    "Curriculum": [
        _Curve("Rejections, as a share of proposals", _rejections, _PERCENT, breakdown=True),
        _Curve("Learnability of valid tasks", _learnability, _PERCENT, breakdown=True),
        _Curve("Program complexity", lambda step: step.complexity),
        _Curve("Edit distance from the references", lambda step: step.edit_distance),
        _Curve("Tokens in a solution", lambda step: _of_role(step.response_tokens, "solve")),
        _Curve("Malformed solutions", lambda step: _of_role(step.malformed, "solve"), _PERCENT),
    ],
    "Updates": [
        _Curve("Gradient norm", lambda step: {_ALL: step.grad_norm}),
        _Curve(
            "Logprob mismatch", lambda step: {_ALL: fmean(step.mismatch.values()) if step.mismatch else None}
        ),
        _Curve("Fresh mismatch", lambda step: {_ALL: step.fresh_mismatch}, ".1~e"),
    ],
    "Time": [_Curve("Seconds in a step", lambda step: {_ALL: step.seconds})],
}


def key_colours(runs: Sequence[History]) -> dict[str, str]:
    """The colour of each run or, for one run, of each kind."""
    names = [run.name for run in runs] if len(runs) > 1 else list(runs[0].steps[0].solve_rate)
    return dict(zip(names, cycle(COLOURS)))


def smoothing_window(runs: Sequence[History]) -> int:
    """How many steps each point is the mean of: an odd number, near a tenth of the longest run."""
    tenth = max(len(run.steps) for run in runs) // 10
    least = 3 if len(runs) > 1 else 1
    return max(least, tenth | 1)


def chart_sections(runs: Sequence[History]) -> dict[str, list[Chart]]:
    """Every chart that has something to show, by its section."""
    sections = {}
    for section, curves in _SECTIONS.items():
        charts = [
            _breakdown_chart(runs, curve) if curve.breakdown else _chart(runs, curve) for curve in curves
        ]
        sections[section] = [chart for chart in charts if chart.traces]
    sections["Time"].append(_busy_chart(runs))
    sections = {"Evaluation": _evaluation_charts(runs), **sections}
    return {section: charts for section, charts in sections.items() if charts}


def smooth(values: Sequence[float], window: int) -> list[float]:
    """A moving mean, centred on each value. Near the ends it takes in what there is."""
    reach = window // 2
    return [fmean(values[max(0, index - reach) : index + reach + 1]) for index in range(len(values))]


def _chart(runs: Sequence[History], curve: _Curve) -> Chart:
    """One run has a line for each kind. Runs that are laid over each other have one each, of the mean."""
    lines: dict[str, _Points] = defaultdict(dict)
    for run in runs:
        for step in run.steps:
            values = {name: value for name, value in curve.read(step).items() if value is not None}
            if values and len(runs) > 1:
                values = {run.name: fmean(values.values())}
            for name, value in values.items():
                lines[name][step.step] = value
    colours = key_colours(runs)
    window = smoothing_window(runs)
    traces = []
    for name, points in lines.items():
        colour = colours.get(name, _GREY)
        if window > 1:  # The values as they were lie faint behind their mean.
            traces.append(_line(name, points, colour) | {"opacity": 0.18, "hoverinfo": "skip"})
        traces.append(_line(name, points, colour, window))
    return Chart(curve.title, curve.ticks, traces)


def _breakdown_chart(runs: Sequence[History], curve: _Curve) -> Chart:
    """One run has a colour for each part. Several have their own, and dashes for the largest parts."""
    readings = {run.name: {step.step: curve.read(step) for step in run.steps} for run in runs}
    totals: dict[str, float] = defaultdict(float)
    for by_step in readings.values():
        for reading in by_step.values():
            for part, value in reading.items():
                totals[part] += value or 0
    parts = sorted(totals, key=lambda part: totals[part], reverse=True)

    def styles(run: str) -> Iterator[tuple[str, str, str, str]]:
        """Each part to draw, with its line's name, colour and dash."""
        if len(runs) == 1:
            return ((part, part, colour, "solid") for part, colour in zip(parts, COLOURS, strict=False))
        colour = key_colours(runs)[run]
        return ((part, f"{run}: {part}", colour, dash) for part, dash in zip(parts, _DASHES, strict=False))

    traces = []
    for run, by_step in readings.items():
        for part, name, colour, dash in styles(run):
            points = {step: reading.get(part) or 0 for step, reading in by_step.items()}
            traces.append(_line(name, points, colour, smoothing_window(runs), dash))
    return Chart(curve.title, curve.ticks, traces, legend=True)


def _evaluation_charts(runs: Sequence[History]) -> list[Chart]:
    """A chart for each suite. One run has a line for each part too; several have only their own."""
    lines: dict[str, dict[str, list[EvaluationRecord]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for evaluation in run.evaluations:
            suite, _, part = evaluation.score.suite.partition(":")
            if len(runs) == 1:
                lines[suite][part or _ALL].append(evaluation)
            elif not part:
                lines[suite][run.name].append(evaluation)
    colours = key_colours(runs)
    return [
        Chart(
            f"{suite}: pass@1, with 95% intervals",
            _PERCENT,
            [_score_line(name, scored, colours.get(name, _GREY)) for name, scored in by_name.items()],
            legend=True,
        )
        for suite, by_name in lines.items()
    ]


def _score_line(name: str, evaluations: Sequence[EvaluationRecord], colour: str) -> dict[str, Any]:
    scores = [evaluation.score for evaluation in evaluations]
    points = {evaluation.version: evaluation.score.pass_at[1] / 100 for evaluation in evaluations}
    bars = {
        "array": [(score.intervals[1][1] - score.pass_at[1]) / 100 for score in scores],
        "arrayminus": [(score.pass_at[1] - score.intervals[1][0]) / 100 for score in scores],
        "thickness": 1,
    }
    return _line(name, points, colour) | {"mode": "lines+markers", "error_y": bars}


def _busy_chart(runs: Sequence[History]) -> Chart:
    parts = list(runs[0].steps[0].busy_seconds)
    traces = []
    for run in runs:
        seconds = sum(step.seconds for step in run.steps)
        shares = [sum(step.busy_seconds[part] for step in run.steps) / seconds for part in parts]
        colour = key_colours(runs)[run.name] if len(runs) > 1 else _GREY
        bar = {"type": "bar", "name": html.escape(run.name), "x": parts, "y": shares}
        traces.append(bar | {"marker": {"color": colour}})
    return Chart("Share of the time that each part was busy", _PERCENT, traces)


def _line(name: str, points: _Points, colour: str, window: int = 1, dash: str = "solid") -> dict[str, Any]:
    return {
        "name": html.escape(name),
        "x": list(points),
        "y": smooth(list(points.values()), window),
        "mode": "lines" if len(points) > 1 else "markers",
        "line": {"color": colour, "width": 1.8, "dash": dash},
    }
