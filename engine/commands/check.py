"""`azr check`: the gates and the grader, with no model."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import msgspec

from engine import config_file
from engine.config_file import Overrides
from engine.errors import AzrError
from engine.selfplay.grading import grade, validate
from engine.selfplay.judge import Judge
from engine.selfplay.kinds import KINDS
from engine.selfplay.plugins import name_kinds
from engine.selfplay.reasons import Reason, Rejected
from engine.selfplay.task_file import Entry, TaskLine, entries_of
from engine.selfplay.user_code import locating_user_errors
from engine.store.records import TaskRecord
from engine.support.concurrency import each_in_windows
from engine.support.files import read_json_lines
from engine.support.threads import run_in_thread
from sandbox import open_sandbox

Tasks = str | os.PathLike[str] | Iterable[Mapping[str, object] | TaskRecord]


class CheckResult(msgspec.Struct, kw_only=True):
    """What the gates and the grader made of a task. Outputs are Python source."""

    valid: bool
    reason: Reason | None = None
    outputs: tuple[str, ...] | None = None  # one for each input
    correct: bool | None = None  # None without an answer or a valid task
    many_inputs: bool = False  # whether its kind has several inputs

    @property
    def output(self) -> str | None:
        """The output of a valid task that has one input."""
        return self.outputs[0] if self.outputs and not self.many_inputs else None

    def as_json(self) -> dict[str, object]:
        """The form that `azr check` prints."""
        outputs = {"outputs": self.outputs} if self.many_inputs else {"output": self.output}
        return {"valid": self.valid, "reason": self.reason, **outputs, "correct": self.correct}


def check(
    tasks: Tasks, overrides: Overrides = (), *, on_result: Callable[[CheckResult], object] | None = None
) -> list[CheckResult]:
    """Validates tasks and grades their answers, as training does, and returns a result for each.

    Args:
        tasks: A JSON Lines file, or its lines as dicts, or the tasks of a run.
        overrides: Settings by dotted key, such as {"sandbox.cpu_seconds": 10}.
        on_result: Called with each result, in order, as it comes.
    """
    config = config_file.load("paper", overrides)
    kinds = KINDS | name_kinds(config.selfplay)
    entries = [entries_of(line, place, kinds)[0] for place, line in _lines(tasks)]

    async def judge_all() -> list[CheckResult]:
        results = []
        async with open_sandbox(config.sandbox) as box:
            async for _, result in each_in_windows(partial(_judge, Judge(box)), entries):
                results.append(result)
                if on_result:
                    on_result(result)
        return results

    with locating_user_errors():
        return run_in_thread(judge_all)


def _lines(tasks: Tasks) -> Iterator[tuple[str, TaskLine]]:
    """Each task, after the words that name it in a message."""
    if isinstance(tasks, str | os.PathLike):
        yield from read_json_lines(Path(tasks), TaskLine)
        return
    for number, task in enumerate(tasks, 1):
        place = f"Task {number}"
        try:
            yield place, msgspec.convert(task, TaskLine, from_attributes=True)
        except msgspec.ValidationError as error:
            raise AzrError(f"{place}: {error}") from None


async def _judge(judge: Judge, entry: Entry) -> CheckResult:
    kind = entry.kind
    try:
        task = await validate(judge, kind, entry.draft)
    except Rejected as rejection:
        return CheckResult(valid=False, reason=rejection.reason, many_inputs=kind.many_inputs)
    [correct] = await grade(judge, kind, task, [entry.answer])
    return CheckResult(valid=True, outputs=task.outputs, correct=correct, many_inputs=kind.many_inputs)
