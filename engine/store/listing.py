"""Reads a run's records a page at a time, so that a live run is never held up."""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

import msgspec

from engine.config import Role
from engine.config_file import PATTERNS
from engine.errors import AzrError, suggest
from engine.selfplay.reasons import Reason
from engine.store.database import read_settings, select
from engine.store.records import FlagRecord, RolloutRecord, StepSummary, TaskRecord
from engine.support.files import read_text

Listable = Literal["steps", "tasks", "rollouts", "flags"]
Record = StepSummary | TaskRecord | RolloutRecord | FlagRecord
_PAGE = 1000
_FIRST_STEP = -1
_LAST_STEP = 1 << 62
_VERDICTS = ("correct", "wrong", "malformed", "valid", *Reason)


class Filters(TypedDict, total=False):
    """What a listing can be narrowed by. None is the same as leaving one out."""

    step: int | str | None  # a number, or "FIRST:LAST" with either left out
    kind: str | None
    role: Role | None
    verdict: str | None
    category: str | None
    contains: str | None  # text in a task's program, or in a response


class _Listing(NamedTuple):
    source: str
    key: tuple[str, ...]
    conditions: dict[str, str]  # by the name of the filter


_OF_RESPONSES = {"kind": "kind = ?", "role": "role = ?", "contains": "instr(text, ?)"}
_LISTINGS: dict[str, _Listing] = {
    "steps": _Listing("steps", ("step",), {}),
    "tasks": _Listing(
        "tasks", ("step", "kind", "episode"), {"kind": "kind = ?", "contains": "instr(program, ?)"}
    ),
    "rollouts": _Listing(
        "rollouts LEFT JOIN prompts USING (step, kind, episode, role)",
        ("step", "kind", "episode", "role", "probe"),
        _OF_RESPONSES | {"verdict": "verdict = ?"},
    ),
    "flags": _Listing(
        "flags",
        ("step", "kind", "episode", "role", "probe", "category"),
        _OF_RESPONSES | {"category": "category = ?"},
    ),
}


def list_records(run: Path, table: Listable, filters: Filters) -> Iterator[Any]:
    """The table's records that pass the filters, in the order of the run."""
    if table not in _LISTINGS:
        raise AzrError(f"A run has no {table}.{suggest(table, _LISTINGS)}")
    listing = _LISTINGS[table]
    first, last = _step_range(filters.get("step"))
    wanted = {name: value for name, value in filters.items() if name != "step" and value is not None}
    for name, value in wanted.items():
        _check_filter(run, table, name, str(value))
    where = " AND ".join([*(listing.conditions[name] for name in wanted), "step <= ?"])
    order = ", ".join(listing.key)
    after = "step >= ?"
    position = [first]
    while True:
        query = f"SELECT * FROM {listing.source} WHERE {where} AND {after} ORDER BY {order} LIMIT {_PAGE}"
        rows = select(run, query, *wanted.values(), last, *position)
        yield from (as_record(table, row) for row in rows)
        if len(rows) < _PAGE:
            return
        position = [rows[-1][column] for column in listing.key]
        after = f"({order}) > ({', '.join('?' * len(position))})"


def as_record(table: Listable, row: dict[str, Any]) -> Any:
    """The record that a row of the table holds."""
    if table == "steps":
        return msgspec.convert(json.loads(row["summary"]), StepSummary)
    if table == "tasks":
        lists = {name: tuple(json.loads(row[name])) for name in ("inputs", "outputs")}
        return TaskRecord(**{**row, **lists, "new": bool(row["new"])})
    return RolloutRecord(**row) if table == "rollouts" else FlagRecord(**row)


def _step_range(steps: int | str | None) -> tuple[int, int]:
    """The first step to list and the last."""
    if steps is None:
        return _FIRST_STEP, _LAST_STEP
    span = re.fullmatch(r"(-?\d{1,9})|(-?\d{1,9})?:(-?\d{1,9})?", str(steps))
    if span is None:
        raise AzrError(f"--step takes a number or a range, such as 7 or 10:20, not {steps!r}.")
    only, first, last = span.groups()
    if only:
        return int(only), int(only)
    return int(first or _FIRST_STEP), int(last or _LAST_STEP)


def _check_filter(run: Path, table: Listable, name: str, value: str) -> None:
    """Refuses a filter that the table lacks, or a value that no record could have."""
    if name not in Filters.__annotations__:
        raise AzrError(f"There is no filter {name}.{suggest(name, Filters.__annotations__)}")
    if name not in _LISTINGS[table].conditions:
        tables = [other for other, listing in _LISTINGS.items() if name in listing.conditions]
        raise AzrError(f"--{name} applies to {' and '.join(tables)}, not to {table}.")
    if name == "contains":
        return
    choices = _choices(run, name)
    if value not in choices:
        raise AzrError(f"{run} has no {name} {value!r}.{suggest(value, choices)}")


def _choices(run: Path, name: str) -> list[str]:
    if name == "role":
        return ["propose", "solve"]
    if name == "verdict":
        return list(_VERDICTS)
    latest = [
        as_record("steps", row) for row in select(run, "SELECT * FROM steps ORDER BY step DESC LIMIT 1")
    ]
    settings = read_settings(run)
    if name == "kind":
        built_in = [entry for entry in settings.get("selfplay.kinds", ()) if ":" not in entry]
        seeded = [row["kind"] for row in select(run, "SELECT DISTINCT kind FROM tasks WHERE step < 0")]
        played = [kind for summary in latest for kind in summary.solve_rate]
        return sorted({*built_in, *seeded, *played})
    # A summary counts every category, but in format 1 only those that were flagged.
    default = [] if settings.get("oversight.patterns") else tomllib.loads(read_text(PATTERNS))
    flagged = [row["category"] for row in select(run, "SELECT DISTINCT category FROM flags")]
    counted = [category for summary in latest for category in summary.flags]
    return sorted({*default, *flagged, *counted})
