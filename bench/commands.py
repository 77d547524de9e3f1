"""How long the quick commands take, on a run of a million rollouts."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench.replayed_run import replayed
from bench.timing import Measurement, spread
from engine.store import database

_STEPS = 580  # of 1,728 rollouts each
_ROUNDS = 5


def run() -> Iterator[Measurement]:
    with replayed({"steps": 1}, mean_tokens=100) as short:
        _copy_first_step(short.path)
        path = str(short.path)
        filters = ["--step=500", "--verdict=wrong", "--limit=20"]
        yield _measure("help", ["--help"], target_seconds=0.5)
        yield _measure("init", ["init", "paper"], target_seconds=0.5)
        yield _measure("inspect", ["inspect", path, "steps"], target_seconds=0.5)
        yield _measure("inspect-rollouts", ["inspect", path, "rollouts", *filters], target_seconds=0.5)
        yield _measure("report", ["report", path], target_seconds=10)


def _copy_first_step(path: Path) -> None:
    """Makes a long run out of one step, by storing its rows again under each later step's number."""
    later_steps = [{"step": step} for step in range(1, _STEPS)]
    with database.connect(path) as connection, connection:
        for table in ("steps", "tasks", "rollouts", "prompts"):
            columns = connection.execute("SELECT name FROM pragma_table_info(?)", [table])
            values = ", ".join(_copied_value(column) for (column,) in columns)
            query = f"INSERT INTO {table} SELECT {values} FROM {table} WHERE step = 0"
            connection.executemany(query, later_steps)


def _copied_value(column: str) -> str:
    """The SQL for a column's value in a copied row."""
    if column == "step":
        return ":step"
    if column == "summary":
        return "json_set(summary, '$.step', :step)"
    return column


def _measure(name: str, arguments: list[str], *, target_seconds: float) -> Measurement:
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "engine", *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return Measurement(
        f"command-{name}", "s", ours=median(times), baseline=target_seconds, spread=spread(times)
    )
