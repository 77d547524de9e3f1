"""Error deduction: given a program and an input, name the exception. The paper tried it and left it out."""

import re

from engine.selfplay.judge import Judge
from engine.selfplay.kinds.triplet import proposer_forms
from engine.selfplay.prompts import Form, last_block, whole_line
from engine.selfplay.reasons import Reason, Rejected
from engine.selfplay.task import IDENTITY, Kind, Task

_NONE = "NoError"
# A class's name, perhaps after its module, or as Python prints the class.
_FIRST_NAME = re.compile(r"""[\s'"`*]*+(?:<class ')?(?:\w++\.(?=\w))*+(\w++)""")
_EXCEPTION = re.compile(r"\b(?:\w+Error|\w+Exception|StopIteration)\b", re.IGNORECASE)
_GOAL = (
    "For this puzzle the call may raise an exception instead of returning, but not by `raise` or `assert`. "
    f"A solver will see both, and must name the exception, or say {_NONE}, without running anything."
)

_REASONING = """\
Work out whether calling `f` on this input raises an exception.
```python
{{ task.program }}
```
```input
{{ task.inputs[0] }}
```
Trace the program step by step. Your answer is the exception's class, or NoError, in one fenced block \
with the label `output`."""

_COMPACT = """\
```python
{{ task.program }}

f({{ task.inputs[0] }})
# The exception that this raises, or NoError:"""


async def _run(judge: Judge, proposal: Task) -> tuple[str, ...]:
    if re.search(r"\b(?:raise|assert)\b", proposal.program):  # It would spell out the answer.
        raise Rejected(Reason.FORBIDDEN)
    name = await judge.exception(proposal.program, proposal.inputs[0])
    if name is not None and not name.isidentifier():
        raise Rejected(Reason.ERROR)
    return (name or _NONE,)


async def _grade(judge: Judge, task: Task, answer: str) -> bool:
    """The answer starts with the name or mentions it, and names no other outside a message."""
    statement, _, message = answer.partition(":")
    names = _EXCEPTION.findall(answer if message.split()[:1] == ["or"] else statement)
    if not names and (first := _FIRST_NAME.match(answer)):
        names = [first[1]]
    return {name.lower() for name in names} == {task.outputs[0].lower()}


ERROR = Kind(
    name="error",
    propose=proposer_forms(_GOAL),
    solve={
        "reasoning": Form(_REASONING, last_block("output")),
        "compact": Form(_COMPACT, whole_line, stop=("\n",)),
    },
    grade=_grade,
    run=_run,
    identity=Task(IDENTITY.program, IDENTITY.inputs, (_NONE,)),
)
