"""Tasks as a suite, asked with the solver's prompts and graded as in training."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from engine.config import Config
from engine.errors import AzrError
from engine.evaluation.families import generate, read_families
from engine.evaluation.suite import LoadedSuite, Posed, Problem, one_by_one
from engine.selfplay.grading import grade, outcome, validate
from engine.selfplay.judge import Judge
from engine.selfplay.plugins import solvable_kinds
from engine.selfplay.prompter import importable
from engine.selfplay.reasons import Reason
from engine.selfplay.task import Task
from engine.selfplay.task_file import Entry, entries_of, read_seeds
from engine.support.concurrency import each_in_windows
from engine.support.threads import run_in_thread
from sandbox import Sandbox, open_sandbox

TASKS = "tasks"
HELD_OUT = "held-out"
_HELD_OUT_ROUNDS = 2


def load_tasks(name: str, file: str, config: Config) -> LoadedSuite:
    """Reads a file in `azr check`'s format, and runs its tasks for their outputs. Each must be valid."""
    if not file:
        raise AzrError(f"The suite {TASKS} needs a file: {TASKS}=FILE.")
    entries = list(read_seeds(Path(file), solvable_kinds(config.selfplay)))
    if not entries:
        raise AzrError(f"{file} holds no task.")
    return _as_suite(name, entries, config)


def load_held_out(config: Config) -> LoadedSuite:
    """The small tasks that come with azr."""
    kinds = solvable_kinds(config.selfplay)
    lines = generate(read_families(Path(__file__).with_name("held_out.toml")), _HELD_OUT_ROUNDS)
    entries = [entries_of(line, f"{HELD_OUT} {number}", kinds)[0] for number, line in enumerate(lines)]
    return _as_suite(HELD_OUT, entries, config)


def _as_suite(name: str, entries: Sequence[Entry], config: Config) -> LoadedSuite:
    chosen = entries[: config.evaluation.limit]
    tasks = run_in_thread(partial(_validate_all, chosen, config))
    return LoadedSuite(
        name=name,
        problems=[_problem(number, chosen[number], task, config) for number, task in enumerate(tasks)],
        partial=len(chosen) < len(entries),
        max_tokens=config.selfplay.max_response_tokens,
        grade=one_by_one(_grade),
    )


async def _validate_all(entries: Sequence[Entry], config: Config) -> list[Task]:
    async def validated(entry: Entry) -> Task | Reason:
        return await outcome(validate(judge, entry.kind, entry.draft))

    tasks = []
    async with open_sandbox(config.sandbox) as box:
        judge = Judge(box)
        results = [result async for _, result in each_in_windows(validated, entries)]
    for entry, result in zip(entries, results, strict=True):
        if isinstance(result, Reason):
            raise AzrError(
                f"{entry.place} is not a valid {entry.kind.name} task ({result}), so it cannot be "
                "scored. `azr check` shows every such line."
            )
        tasks.append(result)
    return tasks


def _problem(number: int, entry: Entry, task: Task, config: Config) -> Problem:
    play = config.selfplay
    posed = Posed.by(entry.kind.solve[play.style], play, modules=importable(config), task=task)
    checks = (entry.kind, task)
    return Problem(str(number), posed.text, checks, posed={play.style: posed}, part=entry.kind.name)


async def _grade(box: Sandbox, problem: Problem, answer: str) -> bool:
    kind, task = problem.checks
    [right] = await grade(Judge(box), kind, task, [answer])
    return bool(right)
