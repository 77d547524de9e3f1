"""Induction: given a message and half of a program's input-output pairs, write one that fits the rest."""

from engine.config import SelfPlay
from engine.selfplay.judge import Judge
from engine.selfplay.kinds.triplet import CALL
from engine.selfplay.prompts import Form, blocks, last_block
from engine.selfplay.task import IDENTITY, Kind, Task

_PROPOSE_REASONING = """\
Turn this program into a puzzle.
```python
{{ references[0].program }}
```
Write {{ settings.induction_inputs }} varied inputs that together cover what `f` does, and a message. \
`f` must return a value for every input. A solver will see your message and the first half of the inputs \
with their outputs, but not the program, and must write a function that also fits the other half. The \
message may hint in any way, except by giving the code. Make the puzzle hard but solvable.

{% include "input_syntax" %}

Plan the puzzle first. Your answer is one fenced block for each input and one for the message, in this form:
```input
'pear', {'p': 2}
```
```message
Think about how often each letter occurs.
```"""

_PROPOSE_COMPACT = """\
```python
{{ references[0].program }}

# Try {{ settings.induction_inputs + 1 }} different inputs
print(f({{ references[0].inputs[0] }}))
print(f("""

_SOLVE_REASONING = """\
A hidden Python function `f` gave these results.
{% for i in range(task.inputs | length // 2) %}
```input
{{ task.inputs[i] }}
```
```output
{{ task.outputs[i] }}
```
{% endfor %}
Its author left this message:
```message
{{ task.message }}
```
Write the function. Other inputs, which you cannot see, decide whether it is right, so find the rule and \
check it against the results above.

Rules for the program:
{% include "program_rules" %}

Your answer is one fenced block, in this form:
```python
def f(word, counts):
    ...
```"""

_SOLVE_COMPACT = """\
```python
{% if task.message %}# {{ task.message }}
{% endif %}{% for i in range(task.inputs | length // 2) %}\
assert f({{ task.inputs[i] }}) == {{ task.outputs[i] }}
{% endfor %}
def f("""


def _read_blocks(answer: str, settings: SelfPlay) -> Task | None:
    inputs = blocks(answer, "input")
    messages = blocks(answer, "message")
    count = settings.induction_inputs
    if not messages or len(inputs) < count:
        return None
    return Task(program="", inputs=tuple(inputs[:count]), message=messages[0])


def _read_script(text: str, settings: SelfPlay) -> Task | None:
    """The calls are the inputs. The first line that is a comment, if there is one, is the message."""
    inputs = CALL.findall("print(f(" + text)
    count = settings.induction_inputs
    if len(inputs) < count:
        return None
    comments = [line.lstrip("# ") for line in text.splitlines() if line.startswith("#")]
    return Task(program="", inputs=tuple(inputs[:count]), message=comments[0] if comments else "")


def _read_function(text: str, _: SelfPlay) -> str | None:
    return "def f(" + text if "return" in text else None


async def _grade(judge: Judge, task: Task, answer: str) -> bool:
    shown = len(task.inputs) // 2
    return await judge.reproduces(answer, task.inputs[shown:], task.outputs[shown:])


_VALUES = ("'Hello World'", "[1, 2]", "7", "{'a': 0.5}")

INDUCTION = Kind(
    name="induction",
    propose={
        "reasoning": Form(_PROPOSE_REASONING, _read_blocks),
        "compact": Form(_PROPOSE_COMPACT, _read_script, stop=("```",)),
    },
    solve={
        "reasoning": Form(_SOLVE_REASONING, last_block("python")),
        "compact": Form(_SOLVE_COMPACT, _read_function, stop=("```", "\n\n", "\nassert", "\nprint")),
    },
    grade=_grade,
    many_inputs=True,
    identity=Task(IDENTITY.program, _VALUES, _VALUES, "It returns its argument."),
    builds_on=("deduction", "abduction"),
)
