"""How long the quick commands take, on a run of a million rollouts."""

import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import median

from bench.replayed_run import replayed
from bench.timing import Result, spread
from engine.store import database

_STEPS = 580  # of 1,728 rollouts each


def run() -> Iterator[Result]:
    with replayed(100, "steps=1") as short:
        short.train()
        path = short.directory.path
        with database.connect(path) as connection, connection:
            for table in ("steps", "tasks", "rollouts"):
                _, *columns = (row[1] for row in connection.execute(f"PRAGMA table_info({table})"))
                copied = ", ".join(columns).replace("summary", "json_set(summary, '$.step', :step)")
                query = f"INSERT INTO {table} SELECT :step, {copied} FROM {table} WHERE step = 0"
                connection.executemany(query, [{"step": step} for step in range(1, _STEPS)])
        for name, arguments, target in (
            ("help", ["--help"], 0.5),
            ("init", ["init", "paper"], 0.5),
            ("inspect", ["inspect", path, "steps"], 0.5),
            (
                "inspect-rollouts",
                ["inspect", path, "rollouts", "--step=500", "--verdict=wrong", "--limit=20"],
                0.5,
            ),
            ("report", ["report", path], 10),
        ):
            times = []
            for _ in range(5):
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-m", "engine", *map(str, arguments)], check=True, capture_output=True
                )
                times.append(time.perf_counter() - start)
            yield Result(f"command-{name}", "s", median(times), target, spread=spread(times))
