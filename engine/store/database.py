"""Reads and writes the run's SQLite database.

It keeps a rollback journal, since WAL is unsafe on a network file system. So a reader can lock a writer out,
and then the rows wait in `pending.db`.
"""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import AzrError
from engine.store import pending, schema

NAME = "run.db"
Row = tuple[object, ...]

_READING_PATIENCE = 600  # seconds
_WRITING_PATIENCE = 1  # New readers are held up for as long as a writer waits.
_PATIENCE_WHILE_PENDING = 0.02


class _Transaction(NamedTuple):
    database: sqlite3.Connection
    is_pending: bool


def create(run: Path) -> None:
    """Makes the run's database, unless it has one."""
    with _connect(run / NAME, "rwc") as database:
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            database.executescript(schema.CREATE)


def insert(run: Path, tables: Mapping[str, Sequence[Row]], forget_text_of: range | None = None) -> bool:
    """Adds all the rows, or none. Then drops the responses and prompts of some steps.

    Returns False if a reader was in the way. The rows are kept all the same, but older text is not dropped.
    """
    with _writing(run) as (database, is_pending):
        for table, rows in tables.items():
            if rows:
                database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)
        if forget_text_of:
            bounds = forget_text_of.start, forget_text_of.stop
            database.execute("UPDATE rollouts SET text = NULL WHERE step >= ? AND step < ?", bounds)
            database.execute("DELETE FROM prompts WHERE step >= ? AND step < ?", bounds)
    return not is_pending


def roll_back(run: Path, step: int) -> None:
    """Deletes this step and all after it."""
    with _writing(run) as (database, is_pending):
        for table in schema.BY_STEP:
            database.execute(f"DELETE FROM {table} WHERE step >= ?", (step,))
        if is_pending:
            pending.note_roll_back(database, step)


def catch_up(run: Path) -> None:
    """Moves any pending rows into the database, if no reader is in the way."""
    if (run / pending.NAME).exists():
        with _writing(run):
            pass


def read_settings(run: Path) -> dict[str, Any]:
    """The config that the run last started with, as it was fitted to the hardware, by dotted key."""
    return {row["key"]: json.loads(row["value"]) for row in select(run, "SELECT * FROM settings")}


def write_settings(run: Path, settings: Mapping[str, object]) -> None:
    with _writing(run) as (database, _):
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
    with _connect(run / NAME, "rw") as database:
        version = _format(database)
        if version == 0:
            raise AzrError(f"{run / NAME} is empty. Put back a copy of it.")
        if version > schema.FORMAT:
            raise AzrError(f"{run} is in format {version}, and this azr reads formats 1 to {schema.FORMAT}.")
        if pending.attach(database, run):
            pending.show_merged(database, has_prompts=version > 1)
        elif version == 1:  # It is read as it is, with no prompts.
            database.execute(f"CREATE TEMP TABLE {schema.PROMPTS}")
        yield database


def is_run(folder: Path) -> bool:
    return (folder / NAME).is_file()


def _format(database: sqlite3.Connection) -> int:
    [(version,)] = database.execute("PRAGMA user_version")
    return int(version)


@contextmanager
def _writing(run: Path) -> Iterator[_Transaction]:
    """A transaction on the database, brought up to date. If that is locked, one on the pending rows."""
    waiting = run / pending.NAME
    patience = _PATIENCE_WHILE_PENDING if waiting.exists() else _WRITING_PATIENCE
    with _connect(run / NAME, "rw", patience) as database:
        if _lock(database, run):
            with database:
                if _format(database) < schema.FORMAT:
                    schema.upgrade(database)
                if waiting.exists():
                    pending.merge(database)
                yield _Transaction(database, is_pending=False)
            waiting.unlink(missing_ok=True)
            return
        pending.create(run)
    with _connect(waiting, "rw") as database, database:
        yield _Transaction(database, is_pending=True)


def _lock(database: sqlite3.Connection, run: Path) -> bool:
    """Begins a transaction that no reader can hold up, and says whether it could."""
    try:
        pending.attach(database, run)
        database.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True


@contextmanager
def _connect(file: Path, mode: str, patience: float = _READING_PATIENCE) -> Iterator[sqlite3.Connection]:
    path = file.resolve()
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True, timeout=patience)) as database:
            yield database
    except sqlite3.Error as error:
        raise AzrError(f"Cannot use {path}: {error}.") from None
