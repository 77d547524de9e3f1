"""Deduction: given a program and an input, predict the output."""

from engine.selfplay.judge import Judge
from engine.selfplay.kinds.triplet import proposer_forms
from engine.selfplay.prompts import Form, last_block, whole_line
from engine.selfplay.task import Kind, Task

_GOAL = "A solver will see both, and must predict the output without running anything."

_REASONING = """\
Work out what `f` returns for this input.
```python
{{ task.program }}
```
```input
{{ task.inputs[0] }}
```
Trace the program step by step. Your answer is a Python literal, not an expression to compute, in one \
fenced block with the label `output`."""

_COMPACT = """\
```python
{{ task.program }}

assert f({{ task.inputs[0] }}) =="""


async def _grade(judge: Judge, task: Task, answer: str) -> bool:
    return judge.matches(answer, task.outputs[0])


async def _runs(judge: Judge, task: Task, answer: str) -> bool:
    return judge.plain_values("", answer) is not None


DEDUCTION = Kind(
    name="deduction",
    propose=proposer_forms(_GOAL),
    solve={
        "reasoning": Form(_REASONING, last_block("output")),
        "compact": Form(_COMPACT, whole_line, stop=("\n",)),
    },
    grade=_grade,
    answer_runs=_runs,
)
