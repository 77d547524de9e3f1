"""Where rows wait while a reader holds the run's database: a second one, with the same tables.

Readers see the two as one. The next write that gets the lock moves the rows over, in one transaction.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from engine.store import schema

NAME = "pending.db"
# The first step that was rolled back meanwhile. The main database's rows no longer count from there on.
_CUT = f"(SELECT coalesce(min(step), {1 << 62}) FROM pending.rolled_back)"


def create(run: Path) -> None:
    """Makes the pending database, unless it exists. It gets its name only when it has its tables."""
    if (run / NAME).exists():
        return
    partial = run / f"{NAME}.partial"
    partial.unlink(missing_ok=True)
    with closing(sqlite3.connect(partial)) as database:
        database.executescript(f"{schema.CREATE} CREATE TABLE rolled_back (step INTEGER);")
    partial.rename(run / NAME)


def attach(database: sqlite3.Connection, run: Path) -> bool:
    """Attaches the pending database, and says whether there is one."""
    file = run.resolve() / NAME
    if not file.exists():
        return False
    try:
        database.execute("ATTACH ? AS pending", [f"{file.as_uri()}?mode=rw"])
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_CANTOPEN and not file.exists():  # Just merged.
            return False
        raise
    return True


def show_merged(database: sqlite3.Connection, has_prompts: bool) -> None:
    """Hides each table behind a view of what it will hold after the merge."""
    conditions = dict.fromkeys(schema.BY_STEP, f"step < {_CUT}")
    conditions["settings"] = "key NOT IN (SELECT key FROM pending.settings)"
    for table, condition in conditions.items():
        parts = [f"SELECT * FROM pending.{table}"]
        if has_prompts or table != "prompts":
            parts.append(f"SELECT * FROM main.{table} WHERE {condition}")
        database.execute(f"CREATE TEMP VIEW {table} AS {' UNION ALL '.join(parts)}")


def note_roll_back(pending: sqlite3.Connection, step: int) -> None:
    pending.execute("INSERT INTO rolled_back VALUES (?)", [step])


def merge(database: sqlite3.Connection) -> None:
    """Moves the pending rows into the main database, inside the caller's transaction."""
    for table in schema.BY_STEP:
        database.execute(f"DELETE FROM main.{table} WHERE step >= {_CUT}")
    for table in (*schema.BY_STEP, "settings"):
        database.execute(f"INSERT OR REPLACE INTO main.{table} SELECT * FROM pending.{table}")
        database.execute(f"DELETE FROM pending.{table}")
    database.execute("DELETE FROM pending.rolled_back")
