"""`azr check`: the gates and the grader, with no model."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from engine import config_file
from engine.config import SelfPlay, Style
from engine.config_file import Overrides
from engine.errors import AzrError
from engine.selfplay.grading import grade, outcome, validate
from engine.selfplay.judge import Judge
from engine.selfplay.plugins import known_kinds
from engine.selfplay.prompts import Form
from engine.selfplay.reasons import Reason
from engine.selfplay.task import Kind, Task
from engine.selfplay.task_file import TaskLine, entries_of, kind_named
from engine.selfplay.user_code import locating_user_errors
from engine.store.records import TaskRecord
from engine.support.concurrency import each_in_windows
from engine.support.files import read_json_lines
from engine.support.threads import run_in_thread
from sandbox import open_sandbox

Tasks = str | os.PathLike[str] | Iterable[Mapping[str, object] | TaskRecord]


class _Case(NamedTuple):
    """What a line asks about. None stands for a malformed proposal or response, or for no answer."""

    kind: Kind
    draft: Task | None
    answer: str | None


class CheckResult(msgspec.Struct, kw_only=True):
    """What the gates and the grader made of a task. Outputs are Python source."""

    valid: bool
    reason: Reason | None = None
    outputs: tuple[str, ...] | None = None  # one for each input
    correct: bool | None = None  # None without a valid task, or an answer that can be read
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
    settings = replace(config.selfplay, style="reasoning")
    kinds = known_kinds(settings)
    with locating_user_errors():
        cases = [_case(line, place, kinds, settings) for place, line in _lines(tasks)]

    async def judge_all() -> list[CheckResult]:
        results = []
        async with open_sandbox(config.sandbox) as box:
            async for _, result in each_in_windows(partial(_judge, Judge(box)), cases):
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


def _case(line: TaskLine, place: str, kinds: Mapping[str, Kind], settings: SelfPlay) -> _Case:
    """The line, with any whole replies read as in training."""

    def read[T](forms: Mapping[Style, Form[T]], reply: str) -> T | None:
        if settings.style not in forms:
            raise AzrError(f"{place}: the kind {kind.name} has no reasoning style, in which to read a reply.")
        return forms[settings.style].read(reply, settings)

    if line.proposal is None:
        entry = entries_of(line, place, kinds)[0]
        kind = entry.kind
        draft: Task | None = entry.draft
    else:
        kind = _kind_of_proposal(line, place, kinds)
        draft = read(kind.propose, line.proposal)
        if draft and line.program is not None:
            draft = replace(draft, program=line.program)
    if line.response is None:
        return _Case(kind, draft, line.answer)
    if line.answer is not None:
        raise AzrError(f"{place}: give either `answer` or `response`, and not both.")
    return _Case(kind, draft, read(kind.solve, line.response))


def _kind_of_proposal(line: TaskLine, place: str, kinds: Mapping[str, Kind]) -> Kind:
    if line.kind is None:
        raise AzrError(f"{place}: a `proposal` needs the field `kind`.")
    kind = kind_named(line.kind, place, kinds)
    if kind.builds_on and line.program is None:
        raise AzrError(f"{place}: a `proposal` of kind {kind.name} needs the `program` that it was shown.")
    if line.input is not None or line.inputs is not None or (line.program is not None and not kind.builds_on):
        raise AzrError(f"{place}: give either a `proposal` or the task itself, and not both.")
    return kind


async def _judge(judge: Judge, case: _Case) -> CheckResult:
    kind = case.kind
    task = await outcome(validate(judge, kind, case.draft)) if case.draft else Reason.FORMAT
    if isinstance(task, Reason):
        return CheckResult(valid=False, reason=task, many_inputs=kind.many_inputs)
    [correct] = await grade(judge, kind, task, [case.answer])
    return CheckResult(valid=True, outputs=task.outputs, correct=correct, many_inputs=kind.many_inputs)
