"""How long each command takes, on small inputs and large ones, and how long its function in the API does."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import azr
from bench.replayed_run import replayed
from bench.timing import Measurement, spread
from engine.store import database

_STEPS = 580  # of 1,728 rollouts each
_MANY_TASKS = 2000
_ROUNDS = 3


def run() -> Iterator[Measurement]:
    yield _measure("help", _command("--help"), target_seconds=0.5)
    yield _measure("init", _command("init", "paper"), target_seconds=0.5)
    yield _against_api("prompts", ["prompts", "quickstart"], partial(azr.prompts, "quickstart"))
    yield _measure("plan", _command("plan", "paper"), target_seconds=60)
    for count in (1, _MANY_TASKS):
        yield from _on_tasks(count)
    yield from _on_a_long_run()


def _on_tasks(count: int) -> Iterator[Measurement]:
    program = "def f(items):\n    return [item * {} for item in sorted(items)]"
    tasks = [
        {"kind": "deduction", "program": program.format(n), "input": "[2, 1]", "answer": f"[{n}, {2 * n}]"}
        for n in range(count)
    ]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tasks.jsonl")
        file.write_text("\n".join(map(json.dumps, tasks)))
        yield _against_api(f"check-{count}", ["check", str(file)], partial(azr.check, file))

        answers = Path(folder, "answers.jsonl")
        answers.write_text("\n".join(json.dumps({"id": str(n), "answer": "[1, 2]"}) for n in range(count)))
        arguments = ["eval", f"--suite=tasks={file}", f"--answers={answers}"]
        evaluate = partial(azr.evaluate, None, f"tasks={file}", answers=answers)
        yield _against_api(f"eval-{count}", arguments, evaluate)


def _on_a_long_run() -> Iterator[Measurement]:
    with replayed({"steps": 1}, mean_tokens=100) as short:
        _copy_first_step(short.path)
        path = str(short.path)
        long = azr.open_run(path)
        yield _against_api("inspect-steps", ["inspect", path, "steps"], long.steps)
        filters = ["--step=500", "--verdict=wrong", "--limit=20"]
        some = partial(long.rollouts, step=500, verdict="wrong", limit=20)
        yield _against_api("inspect-rollouts", ["inspect", path, "rollouts", *filters], some)
        search = partial(long.rollouts, contains="nowhere")
        yield _against_api("inspect-search", ["inspect", path, "rollouts", "--contains=nowhere"], search)
        yield _against_api("inspect-tasks", ["inspect", path, "tasks", "--json"], long.tasks)
        yield _against_api("report", ["report", path], partial(azr.report, long))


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


def _command(*arguments: str) -> Callable[[], object]:
    return partial(
        subprocess.run, [sys.executable, "-m", "engine", *arguments], check=True, capture_output=True
    )


def _measure(name: str, work: Callable[[], object], *, target_seconds: float) -> Measurement:
    times = _times(work)
    return Measurement(f"command-{name}", "s", median(times), baseline=target_seconds, spread=spread(times))


def _against_api(name: str, arguments: list[str], function: Callable[[], object]) -> Measurement:
    times = _times(_command(*arguments))
    in_process = median(_times(function))
    unit = "s, against the API"
    return Measurement(f"command-{name}", unit, median(times), baseline=in_process, spread=spread(times))


def _times(work: Callable[[], object]) -> list[float]:
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times
