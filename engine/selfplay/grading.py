"""Validating a proposal and grading its answers: the same code for training and for `azr check`."""

from collections.abc import Sequence

from msgspec.structs import replace

from engine.selfplay.judge import Judge
from engine.selfplay.reasons import Reason, Rejected
from engine.selfplay.task import Kind, Task
from engine.selfplay.user_code import awaited
from engine.support.concurrency import each


async def validate(judge: Judge, kind: Kind, proposal: Task) -> Task:
    """The proposal with its outputs, if it passes the gates. Raises `Rejected` if not."""
    count = len(proposal.inputs)
    right_count = count >= 2 if kind.many_inputs else count == 1
    if not right_count or not await awaited(kind.accepts(judge, proposal)):
        raise Rejected(Reason.INPUT)
    return replace(proposal, outputs=tuple(await awaited(kind.run(judge, proposal))))


async def grade(judge: Judge, kind: Kind, task: Task, answers: Sequence[str | None]) -> list[bool | None]:
    """Whether each answer is right, or None where there is no answer. Identical answers are graded once."""
    distinct = [answer for answer in dict.fromkeys(answers) if answer is not None]
    results = await each(lambda answer: awaited(kind.grade(judge, task, answer)), distinct)
    verdicts = dict(zip(distinct, results, strict=True))
    return [None if answer is None else bool(verdicts[answer]) for answer in answers]
