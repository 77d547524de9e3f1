"""Validating a proposal and grading its answers: the same code for training and for `azr check`."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from engine.selfplay.judge import Judge
from engine.selfplay.reasons import Reason, Rejected
from engine.selfplay.task import Kind, Task
from engine.support.concurrency import each


async def validate(judge: Judge, kind: Kind, proposal: Task) -> Task:
    """The proposal with its outputs, if it passes the gates. Raises `Rejected` if not."""
    count = len(proposal.inputs)
    right_count = count >= 2 if kind.many_inputs else count == 1
    if not right_count or not kind.accepts(judge, proposal):
        raise Rejected(Reason.INPUT)
    return replace(proposal, outputs=await kind.run(judge, proposal))


async def grade(judge: Judge, kind: Kind, task: Task, answers: Sequence[str | None]) -> list[bool | None]:
    """Whether each answer is right, or None where there is no answer. Identical answers are graded once."""
    distinct = [answer for answer in dict.fromkeys(answers) if answer is not None]
    results = await each(partial(kind.grade, judge, task), distinct)
    verdicts = dict(zip(distinct, results, strict=True))
    return [None if answer is None else bool(verdicts[answer]) for answer in answers]
