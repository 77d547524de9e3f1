"""Abduction: given a program and an output, find any input that gives it."""

import re

from engine.config import SelfPlay
from engine.selfplay.judge import Judge
from engine.selfplay.kinds.triplet import ARGUMENTS, proposer_forms
from engine.selfplay.prompts import Form, last_block
from engine.selfplay.task import Kind, Task

_GOAL = (
    "A solver will see the program and its output, and must find an input that gives that output without "
    "running anything. Your input must be made of literals."
)

_REASONING = """\
Find an input for which `f` returns this output. Any input that does is right.
```python
{{ task.program }}
```
```output
{{ task.outputs[0] }}
```
Work backward, and check your guess by tracing it. {% include "input_syntax" %} Use literals, not \
expressions to compute. Your answer is one fenced block with the label `input`, which \
holds only the arguments."""

_COMPACT = """\
```python
{{ task.program }}

assert {{ task.outputs[0] }} == f("""

_CALL = re.compile(ARGUMENTS + r"\)\s*(?:#.*)?")


def _read_call(line: str, _: SelfPlay) -> str | None:
    call = _CALL.fullmatch(line)
    return call[1] if call else None


def _accepts(judge: Judge, proposal: Task) -> bool:
    # An answer must be data, and a task's own input must be an answer.
    return judge.is_data(proposal.program, proposal.inputs[0])


async def _grade(judge: Judge, task: Task, answer: str) -> bool:
    if not judge.is_data(task.program, answer):
        return False
    return await judge.reproduces(task.program, [answer], task.outputs)


async def _runs(judge: Judge, task: Task, answer: str) -> bool:
    return judge.is_data(task.program, answer) and await judge.returns(task.program, answer)


ABDUCTION = Kind(
    name="abduction",
    propose=proposer_forms(_GOAL),
    solve={
        "reasoning": Form(_REASONING, last_block("input")),
        "compact": Form(_COMPACT, _read_call, stop=("\n",)),
    },
    grade=_grade,
    answer_runs=_runs,
    accepts=_accepts,
    answers_input=True,
)
