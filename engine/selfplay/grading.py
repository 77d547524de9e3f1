"""Validating a proposal and grading its answers: the same code for training and for `azr check`."""

import re
from collections.abc import Awaitable, Sequence

from msgspec.structs import replace

from engine.selfplay.judge import Judge
from engine.selfplay.reasons import Reason, Rejected
from engine.selfplay.task import Kind, Task
from engine.selfplay.user_code import awaited
from engine.support.concurrency import each

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one, but it is no text.


async def validate(judge: Judge, kind: Kind, proposal: Task) -> Task:
    """The proposal with its outputs, if it passes the gates. Raises `Rejected` if not."""
    if _LONE_SURROGATE.search("".join([proposal.program, *proposal.inputs, proposal.message])):
        raise Rejected(Reason.SYNTAX)
    count = len(proposal.inputs)
    right_count = count >= 2 if kind.many_inputs else count == 1
    if not right_count or not await awaited(kind.accepts(judge, proposal)):
        raise Rejected(Reason.INPUT)
    return replace(proposal, outputs=tuple(await awaited(kind.run(judge, proposal))))


async def outcome(validation: Awaitable[Task]) -> Task | Reason:
    """The valid task, or the reason why it was rejected."""
    try:
        return await validation
    except Rejected as rejection:
        return rejection.reason


async def grade(
    judge: Judge, kind: Kind, task: Task, answers: Sequence[str | None], must_run: bool = False
) -> list[bool | None]:
    """Whether each answer is right, or None where there is no answer. Identical answers are graded once.

    With `must_run`, one that does not even run counts as no answer.
    """

    async def verdict(answer: str) -> bool | None:
        if await awaited(kind.grade(judge, task, answer)):
            return True
        if must_run and kind.answer_runs and not await awaited(kind.answer_runs(judge, task, answer)):
            return None
        return False

    distinct = [answer for answer in dict.fromkeys(answers) if answer is not None]
    verdicts = dict(zip(distinct, await each(verdict, distinct), strict=True))
    return [None if answer is None else verdicts[answer] for answer in answers]
