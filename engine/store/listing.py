"""Reads a run's steps, tasks, rollouts or flags, a page at a time, so that a live run is never held up."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.errors import AzrError
from engine.store.database import select

_PAGE = 1000
_ORDER = {
    "steps": "step",
    "tasks": "step, kind, episode",
    "rollouts": "step, kind, episode, role, probe",
    "flags": "step, kind, episode, role, probe, category",
}
# What each filter looks at, in each table that has it.
_FILTERS = {
    "kind": dict.fromkeys(("tasks", "rollouts", "flags"), "kind = ?"),
    "role": dict.fromkeys(("rollouts", "flags"), "role = ?"),
    "verdict": {"rollouts": "verdict = ?"},
    "category": {"flags": "category = ?"},
    "contains": {"tasks": "instr(program, ?)", "rollouts": "instr(text, ?)", "flags": "instr(text, ?)"},
}


def list_rows(
    run: Path, table: str, steps: str | None = None, **filters: str | None
) -> Iterator[dict[str, Any]]:
    """`steps` is N, or FIRST:LAST with either left out."""
    span = re.fullmatch(r"(-?\d{1,9})?(:(-?\d{1,9})?)?", steps or ":")
    if span is None:
        raise AzrError(f"--step takes a number or a range, such as 7 or 10:20, not {steps!r}.")
    first = span[1] or -1
    last = (span[3] or 1 << 62) if span[2] else span[1]
    given = {name: value for name, value in filters.items() if value is not None}
    if odd := [name for name in given if table not in _FILTERS[name]]:
        raise AzrError(f"--{odd[0]} applies to {' and '.join(_FILTERS[odd[0]])}, not to {table}.")
    where = " AND ".join([*(_FILTERS[name][table] for name in given), "step <= ?"])
    order = _ORDER[table]
    after = "step >= ?"
    key = [int(first)]
    while True:
        query = f"SELECT * FROM {table} WHERE {where} AND {after} ORDER BY {order} LIMIT {_PAGE}"
        rows = select(run, query, *given.values(), int(last), *key)
        for row in rows:
            if table == "tasks":
                row |= {"new": bool(row["new"])} | {
                    name: json.loads(row[name]) for name in ("inputs", "outputs")
                }
            yield json.loads(row["summary"]) if table == "steps" else row
        if len(rows) < _PAGE:
            return
        key = [rows[-1][column] for column in order.split(", ")]
        after = f"({order}) > ({', '.join('?' * len(key))})"
