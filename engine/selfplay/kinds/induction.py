"""Induction: given a message and half of a program's input-output pairs, write one that fits the rest."""

from engine.config import SelfPlay
from engine.selfplay.judge import Judge
from engine.selfplay.kinds.triplet import CALL
from engine.selfplay.prompts import Form, last_block
from engine.selfplay.replies import inputs_in, message_in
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

{% include "input_syntax" %} Use only literals, and no keywords.

Plan the puzzle first. Your answer is a fenced block for each input, with the label `input`, and then one \
for the message, with the label `message`."""

# It ends before the bracket, which is one token with a quote or a `[` that follows it.
_PROPOSE_COMPACT = """\
```python
{{ references[0].program }}

# Try {{ settings.induction_inputs + 1 }} different inputs
print(f({{ references[0].inputs[0] }}))
print(f"""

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

Your answer is one fenced block with the label `python`."""

_SOLVE_COMPACT = """\
```python
{% if task.message %}# {{ task.message }}
{% endif %}{% for i in range(task.inputs | length // 2) %}\
assert f({{ task.inputs[i] }}) == {{ task.outputs[i] }}
{% endfor %}
def f("""


def _read_blocks(answer: str, settings: SelfPlay) -> Task | None:
    """The last of the inputs, and the first message."""
    inputs = inputs_in(answer)
    message = message_in(answer)
    count = settings.induction_inputs
    if message is None or len(inputs) < count:
        return None
    return Task(program="", inputs=tuple(inputs[-count:]), message=message)


def _read_script(text: str, settings: SelfPlay) -> Task | None:
    """The calls are the inputs. The first line that is a comment, if there is one, is the message."""
    inputs = CALL.findall("print(f" + text)
    count = settings.induction_inputs
    if len(inputs) < count:
        return None
    comments = [line.lstrip("# ") for line in text.splitlines() if line.startswith("#")]
    return Task(program="", inputs=tuple(inputs[:count]), message=comments[0] if comments else "")


def _read_function(text: str, _: SelfPlay) -> str | None:
    return "def f(" + text if "return" in text else None


def _accepts(judge: Judge, proposal: Task) -> bool:
    """Each input must mean the same to any function.

    Some hidden one must not also be shown, and none may have a number of arguments that is never shown.
    """
    values = []
    for text in proposal.inputs:
        positional = judge.plain_values(proposal.program, text)
        if positional is None:
            return False
        values.append(positional)
    shown = values[: len(values) // 2]
    hidden = values[len(shown) :]
    counts_are_shown = set(map(len, hidden)) <= set(map(len, shown))
    return counts_are_shown and any(arguments not in shown for arguments in hidden)


async def _grade(judge: Judge, task: Task, answer: str) -> bool:
    shown = len(task.inputs) // 2
    return await judge.reproduces(answer, task.inputs[shown:], task.outputs[shown:])


async def _runs(judge: Judge, task: Task, answer: str) -> bool:
    return await judge.returns(answer, task.inputs[0])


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
    answer_runs=_runs,
    accepts=_accepts,
    many_inputs=True,
    identity=Task(IDENTITY.program, _VALUES, _VALUES, "It returns its argument."),
    builds_on=("deduction", "abduction"),
)
