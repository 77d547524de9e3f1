"""`azr check`: the gates and the grader, with no model."""

from collections.abc import Callable, Sequence
from functools import partial

from engine.selfplay.grading import grade, validate
from engine.selfplay.judge import Judge, Rejected
from engine.selfplay.task_file import Entry
from engine.support.concurrency import each
from sandbox import Settings, open_sandbox

_WINDOW = 256  # lines judged at once


async def check(
    lines: Sequence[Entry], settings: Settings, emit: Callable[[dict[str, object]], None]
) -> None:
    """Emits each line's result, in order."""
    async with open_sandbox(settings) as box:
        judge_line = partial(_judge_line, Judge(box))
        for start in range(0, len(lines), _WINDOW):
            for result in await each(judge_line, lines[start : start + _WINDOW]):
                emit(result)


async def _judge_line(judge: Judge, line: Entry) -> dict[str, object]:
    kind = line.kind
    field = "outputs" if kind.many_inputs else "output"
    try:
        task = await validate(judge, kind, line.draft)
    except Rejected as rejection:
        return {"valid": False, "reason": rejection.reason, field: None, "correct": None}
    [correct] = await grade(judge, kind, task, [line.answer])
    output = task.outputs if kind.many_inputs else task.outputs[0]
    return {"valid": True, "reason": None, field: output, "correct": correct}
