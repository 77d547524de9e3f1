"""The run's SQLite database. It keeps a rollback journal, since WAL is unsafe on a network file system."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from engine.errors import AzrError

FORMAT = 2
NAME = "run.db"
Row = tuple[object, ...]

# All that format 2 adds to format 1. An episode's probes share their prompt, so it is kept once.
_PROMPTS = """prompts (
    step INTEGER, kind TEXT, episode INTEGER, role TEXT, prompt TEXT,
    PRIMARY KEY (step, kind, episode, role)
)"""
_UPGRADE = f"BEGIN; CREATE TABLE {_PROMPTS}; PRAGMA user_version = {FORMAT}; COMMIT;"
_SCHEMA = f"""
BEGIN;
PRAGMA user_version = {FORMAT};
CREATE TABLE {_PROMPTS};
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
_BY_STEP = ("steps", "tasks", "rollouts", "prompts", "flags", "evaluations")


def create(run: Path) -> None:
    """Makes the run's database, unless it has one."""
    with _connect(run, "rwc") as database:
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            database.executescript(_SCHEMA)


def upgrade(run: Path) -> None:
    """Brings a database to the current format, which it needs before it is written to."""
    with _connect(run, "rw") as database:
        if _format(database) < FORMAT:
            database.executescript(_UPGRADE)


def insert(run: Path, tables: Mapping[str, Sequence[Row]], forget_text_of: range | None = None) -> None:
    """Adds all the rows, or none. Then drops the responses and prompts of some steps."""
    with connect(run) as database, database:
        for table, rows in tables.items():
            if rows:
                database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)
        if forget_text_of:
            bounds = forget_text_of.start, forget_text_of.stop
            database.execute("UPDATE rollouts SET text = NULL WHERE step >= ? AND step < ?", bounds)
            database.execute("DELETE FROM prompts WHERE step >= ? AND step < ?", bounds)


def roll_back(run: Path, step: int) -> None:
    """Deletes this step and all after it."""
    with connect(run) as database, database:
        for table in _BY_STEP:
            database.execute(f"DELETE FROM {table} WHERE step >= ?", (step,))


def read_settings(run: Path) -> dict[str, Any]:
    """The config that the run last started with, as it was fitted to the hardware, by dotted key."""
    return {row["key"]: json.loads(row["value"]) for row in select(run, "SELECT * FROM settings")}


def write_settings(run: Path, settings: Mapping[str, object]) -> None:
    with connect(run) as database, database:
        rows = [(key, json.dumps(value)) for key, value in settings.items()]
        database.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", rows)


def select(run: Path, query: str, *values: object) -> list[dict[str, Any]]:
    """Runs a query. It reads all the rows at once, since an open reader holds up the run's writes."""
    with connect(run) as database:
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute(query, values)]


@contextmanager
def connect(run: Path) -> Iterator[sqlite3.Connection]:
    """Opens a run's database, in any format that azr has written."""
    if not is_run(run):
        raise AzrError(f"{run} is not a run directory: it has no {NAME}.")
    # Writable where permitted, so that a journal left by a killed run can be rolled back.
    with _connect(run, "rw") as database:
        version = _format(database)
        if version == 1:  # It is read as it is, with no prompts.
            database.execute(f"CREATE TEMP TABLE {_PROMPTS}")
        elif version != FORMAT:
            raise AzrError(f"{run} is in format {version}, and this azr reads formats 1 to {FORMAT}.")
        yield database


def is_run(folder: Path) -> bool:
    return (folder / NAME).is_file()


def _format(database: sqlite3.Connection) -> int:
    [(version,)] = database.execute("PRAGMA user_version")
    return int(version)


@contextmanager
def _connect(run: Path, mode: str) -> Iterator[sqlite3.Connection]:
    path = run.resolve() / NAME
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True, timeout=600)) as database:
            yield database
    except sqlite3.Error as error:
        raise AzrError(f"Cannot use {path}: {error}.") from None
