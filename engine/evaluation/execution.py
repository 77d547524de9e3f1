"""CRUXEval and LiveCodeBench's execution suite: predict a call's input or its output.

By their rules an answer may be any expression, and gets 3 s. Here it must also be plain data.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from engine.config import SelfPlay
from engine.evaluation.assertions import assertion
from engine.evaluation.livecodebench import MODULES, PRELUDE
from engine.evaluation.suite import Posed, Problem, Suite, one_by_one, run_harness
from engine.selfplay.kinds.abduction import ABDUCTION
from engine.selfplay.kinds.deduction import DEDUCTION
from engine.selfplay.task import Kind, Task
from sandbox import Sandbox

_SECONDS = 3
_QUESTION = """\
{goal}
```python
{code}

assert {call} == {output}
```
Give the completed assertion, on one line, in a fenced block."""
_FIND_INPUT = "Replace ?? with arguments that make the assertion pass. Any that do are right."
_FIND_OUTPUT = "Replace ?? with the literal that makes the assertion pass."


def _input_problem(row: dict[str, Any], _: int) -> Problem:
    question = _QUESTION.format(goal=_FIND_INPUT, code=row["code"], call="f(??)", output=row["output"])
    script = _script(ABDUCTION, row, read=lambda line: assertion(f"f({line}")[0])
    return Problem(row["id"], question, (row["code"], row["output"], None), posed={"compact": script})


def _cruxeval_output_problem(row: dict[str, Any], _: int) -> Problem:
    problem = _output_problem(row, call=f"f({row['input']})")
    script = _script(DEDUCTION, row, read=lambda line: line.strip() or None)
    return replace(problem, posed={"compact": script})


def _script(kind: Kind, row: dict[str, Any], read: Callable[[str], str | None]) -> Posed:
    """A row as a script to continue. A very small model would only repeat a question."""
    task = Task(row["code"], inputs=(row.get("input", ""),), outputs=(row["output"],))
    form = replace(kind.solve["compact"], reader=lambda line, _: read(line))
    return Posed.by(form, SelfPlay(style="compact"), task=task)


def _output_problem(row: dict[str, Any], call: str, prelude: str = "") -> Problem:
    question = _QUESTION.format(goal=_FIND_OUTPUT, code=row["code"], call=call, output="??")
    return Problem(str(row["id"]), question, checks=(prelude + row["code"], row["output"], call))


def _extract_input(response: str, _problem: Problem) -> str | None:
    call, _ = assertion(response)
    return call


def _extract_output(response: str, _problem: Problem) -> str | None:
    _, output = assertion(response)
    return output


async def _grade(box: Sandbox, problem: Problem, answer: str) -> bool:
    code, output, call = problem.checks  # There is no call where the input is to be predicted.
    function = call.partition("(")[0].strip() if call else "f"
    result = await run_harness(box, "execution", _SECONDS, code, function, output, answer, call is None)
    return result.value is True


CRUXEVAL_I = Suite(
    name="cruxeval-i",
    hub="cruxeval-org/cruxeval",
    problem=_input_problem,
    extract=_extract_input,
    grade=one_by_one(_grade),
)
CRUXEVAL_O = Suite(
    name="cruxeval-o",
    hub="cruxeval-org/cruxeval",
    problem=_cruxeval_output_problem,
    extract=_extract_output,
    grade=one_by_one(_grade),
)
LIVECODEBENCH_EXECUTION = Suite(
    name="livecodebench-execution",
    hub="livecodebench/execution-v2",
    problem=lambda row, _: _output_problem(row, call=row["input"], prelude=PRELUDE),
    extract=_extract_output,
    grade=one_by_one(_grade),
    modules=MODULES,
)
