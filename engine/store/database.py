"""The run's SQLite database. It keeps a rollback journal, since WAL is unsafe on a network file system."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from engine.errors import AzrError

FORMAT = 1
NAME = "run.db"

_SCHEMA = f"""
PRAGMA user_version = {FORMAT};
CREATE TABLE steps (step INTEGER PRIMARY KEY, summary TEXT NOT NULL);
CREATE TABLE tasks (
    step INTEGER, kind TEXT, episode INTEGER, task BLOB, program TEXT, inputs TEXT, outputs TEXT,
    message TEXT, new INTEGER, success_rate REAL,
    PRIMARY KEY (step, kind, episode)
);
CREATE TABLE rollouts (
    step INTEGER, kind TEXT, episode INTEGER, role TEXT, probe INTEGER, task BLOB, text TEXT, tokens INTEGER,
    version INTEGER, verdict TEXT, reward REAL,
    PRIMARY KEY (step, kind, episode, role, probe)
);
"""


def create(run: Path) -> None:
    with _connect(run, "rwc") as database:
        database.executescript(_SCHEMA)


def insert(run: Path, tables: Mapping[str, Sequence[tuple[object, ...]]]) -> None:
    """Adds all the rows, or none."""
    with _connect(run, "rw") as database, database:
        for table, rows in tables.items():
            if rows:
                database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)


def read_steps(run: Path) -> list[dict[str, Any]]:
    if not (run / NAME).is_file():
        raise AzrError(f"{run} is not a run directory: it has no {NAME}.")
    # Writable where permitted, so that a journal left by a killed run can be rolled back.
    with _connect(run, "rw") as database:
        [(version,)] = database.execute("PRAGMA user_version")
        if version != FORMAT:
            raise AzrError(f"{run} is in format {version}, and this azr reads format {FORMAT}.")
        return [
            json.loads(summary) for (summary,) in database.execute("SELECT summary FROM steps ORDER BY step")
        ]


@contextmanager
def _connect(run: Path, mode: str) -> Iterator[sqlite3.Connection]:
    path = run.resolve() / NAME
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True, timeout=60)) as database:
            yield database
    except sqlite3.Error as error:
        raise AzrError(f"Cannot use {path}: {error}.") from None
