"""The run's SQLite database. It keeps a rollback journal, since WAL is unsafe on a network file system."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from engine.config import Precision
from engine.errors import AzrError

FORMAT = 1
NAME = "run.db"
Row = tuple[object, ...]

_SCHEMA = f"""
BEGIN;
PRAGMA user_version = {FORMAT};
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE steps (step INTEGER PRIMARY KEY, summary TEXT NOT NULL);
CREATE TABLE tasks (
    step INTEGER, kind TEXT, episode INTEGER, task TEXT, program TEXT, inputs TEXT, outputs TEXT,
    message TEXT, new INTEGER, success_rate REAL,
    PRIMARY KEY (step, kind, episode)
);
CREATE TABLE rollouts (
    step INTEGER, kind TEXT, episode INTEGER, role TEXT, probe INTEGER, task TEXT, tokens INTEGER,
    version INTEGER, verdict TEXT, reward REAL, text TEXT,
    PRIMARY KEY (step, kind, episode, role, probe)
);
CREATE TABLE flags (
    step INTEGER, kind TEXT, episode INTEGER, role TEXT, probe INTEGER, category TEXT, matched TEXT,
    text TEXT,
    PRIMARY KEY (step, kind, episode, role, probe, category)
);
CREATE TABLE evaluations (step INTEGER, suite TEXT, scores TEXT NOT NULL, PRIMARY KEY (step, suite));
COMMIT;
"""
_BY_STEP = ("steps", "tasks", "rollouts", "flags", "evaluations")


def create(run: Path) -> None:
    """Leaves one that exists as it is."""
    with _connect(run, "rwc") as database:
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            database.executescript(_SCHEMA)


def insert(run: Path, tables: Mapping[str, Sequence[Row]], forget_text_of: range | None = None) -> None:
    """Adds all the rows, or none. Then drops the text of some steps' rollouts."""
    with connect(run) as database, database:
        for table, rows in tables.items():
            if rows:
                database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)
        if forget_text_of:
            bounds = forget_text_of.start, forget_text_of.stop
            database.execute("UPDATE rollouts SET text = NULL WHERE step >= ? AND step < ?", bounds)


def roll_back(run: Path, step: int) -> None:
    """Deletes this step and all after it."""
    with connect(run) as database, database:
        for table in _BY_STEP:
            database.execute(f"DELETE FROM {table} WHERE step >= ?", (step,))


def read_settings(run: Path) -> dict[str, Any]:
    return {row["key"]: json.loads(row["value"]) for row in select(run, "SELECT * FROM settings")}


def write_settings(run: Path, settings: Mapping[str, object]) -> None:
    with connect(run) as database, database:
        rows = [(key, json.dumps(value)) for key, value in settings.items()]
        database.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", rows)


def read_steps(run: Path) -> list[dict[str, Any]]:
    return [json.loads(row["summary"]) for row in select(run, "SELECT summary FROM steps ORDER BY step")]


def read_precision(run: Path, version: int) -> Precision:
    """The policy's type at a version. Where a step names none, its weights were published in bfloat16."""
    steps = select(run, "SELECT summary FROM steps WHERE step = ?", version - 1)
    summary = json.loads(steps[0]["summary"]) if steps else {}
    precision: Precision = summary.get("precision", "bfloat16")
    return precision


def select(run: Path, query: str, *values: object) -> list[dict[str, Any]]:
    """All the rows at once, since a reader holds up the run's writes."""
    with connect(run) as database:
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute(query, values)]


@contextmanager
def connect(run: Path) -> Iterator[sqlite3.Connection]:
    if not (run / NAME).is_file():
        raise AzrError(f"{run} is not a run directory: it has no {NAME}.")
    # Writable where permitted, so that a journal left by a killed run can be rolled back.
    with _connect(run, "rw") as database:
        [(version,)] = database.execute("PRAGMA user_version")
        if version != FORMAT:
            raise AzrError(f"{run} is in format {version}, and this azr reads format {FORMAT}.")
        yield database


@contextmanager
def _connect(run: Path, mode: str) -> Iterator[sqlite3.Connection]:
    path = run.resolve() / NAME
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True, timeout=600)) as database:
            yield database
    except sqlite3.Error as error:
        raise AzrError(f"Cannot use {path}: {error}.") from None
