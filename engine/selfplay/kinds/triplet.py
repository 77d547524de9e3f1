"""Proposing a program and one input, which deduction and abduction do alike."""

import re

from engine.config import SelfPlay, Style
from engine.selfplay.fences import fenced_blocks
from engine.selfplay.programs import with_entry_point, with_values
from engine.selfplay.prompts import Form
from engine.selfplay.replies import defines_f, inputs_in, without_call
from engine.selfplay.task import Task

_REASONING = """\
Invent a Python puzzle: a program and one input for it. GOAL

Make it hard but fair. Good puzzles carry state through several steps, with data structures, recursion, \
search or dynamic programming, and can still be worked out by careful thought alone.

Rules for the program:
{% include "program_rules" %}{% if signature %}
- `f` begins with `def f({{ signature }}):`.{% endif %}

{% include "input_syntax" %}
{% if references %}
Here are earlier puzzles. Yours must differ from all of them in what it computes.
{% for task in references %}
```python
{{ task.program }}
```
```input
{{ task.inputs[0] }}
```
```output
{{ task.outputs[0] }}
```
{% endfor %}{% endif %}{% if helpers %}
These functions are already defined. Your `f` must call every one of them, and must not define them again.
```python
{{ helpers | join("\\n\\n") }}
```
{% endif %}
Plan the puzzle first. Your answer is two fenced blocks: the program, with the label `python`, and then its \
input, with the label `input`."""

_COMPACT = """\
{% for task in references %}```python
{{ task.program }}

print(f({{ task.inputs[0] }}))
```

{% endfor %}```python
{% for helper in helpers %}{{ helper }}

{% endfor %}def f("""

# A line up to a comment. Strings are skipped whole, since they may hold a bracket or a `#`.
ARGUMENTS = r"""((?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|[^#'"\n])*)"""
# A line that prints one call of f, and perhaps ends in a comment.
CALL = re.compile(rf"^print\(f\({ARGUMENTS}\)\)[ \t]*(?:#.*)?$", re.MULTILINE)
# A line with one call of f, which it prints, assigns or only makes.
_ANY_CALL = re.compile(rf"^(?:(print\()|\w+ = )?f\({ARGUMENTS}\)(?(1)\))[ \t]*(?:#.*)?$", re.MULTILINE)
_DEFINITION = re.compile(r"^def |\blambda\b", re.MULTILINE)


def proposer_forms(goal: str) -> dict[Style, Form[Task]]:
    """The prompts for a program and one input. `goal` tells a reasoning proposer what the solver must do."""
    return {
        "reasoning": Form(_REASONING.replace("GOAL", goal), _read_blocks),
        "compact": Form(_COMPACT, _read_script, stop=("```",)),
    }


def _read_blocks(answer: str, _: SelfPlay) -> Task | None:
    """The first block of code, and the first input. Of two blocks with no such label, that is the second."""
    found = [block.body for block in fenced_blocks(answer) if block.label not in ("input", "output")]
    programs = [*filter(defines_f, found)] or [*filter(_DEFINITION.search, found)] or found
    inputs = inputs_in(answer)
    if not inputs and len(found) == 2 and programs == found[:1]:
        inputs = found[1:]
    if not programs or not inputs:
        return None
    program, arguments = with_entry_point(programs[0], inputs[0])
    return Task(program, (without_call(arguments),))


def _read_script(text: str, _: SelfPlay) -> Task | None:
    call = _ANY_CALL.search(text)
    if not call:
        return None
    program = "def f(" + text[: call.start()].rstrip()
    return Task(program, (with_values(call[2], program),))
