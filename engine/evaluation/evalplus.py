"""HumanEval+ and MBPP+. A program must agree with the reference on every base and extra input."""

import re
import textwrap
from typing import Any

from engine.evaluation.code_answers import is_body, program_in
from engine.evaluation.livecodebench import MODULES
from engine.evaluation.suite import Problem, Suite, one_by_one, run_harness
from sandbox import Sandbox

_SECONDS = 300  # for all of a problem's tests, and the reference's runs of them
_SCRIPT_SECONDS = 60
_ASK = "Give the whole function, with its imports, in one fenced block."


def _problem(row: dict[str, Any], _: int) -> Problem:
    """Reads a row of either suite.

    The release files hold inputs. The hub's copy holds a script with the same tests written out.
    """
    name = f"Mbpp/{row['task_id']}" if isinstance(row["task_id"], int) else row["task_id"]
    humaneval = name.startswith("HumanEval")
    question = _humaneval_question(row) if humaneval else _mbpp_question(row)
    opening = row["prompt"] if humaneval else ""  # The code that an answer continues.
    hints = (f"def {row['entry_point']}(",) if "entry_point" in row else ()
    if "plus_input" in row:
        inputs = [*row["base_input"], *row["plus_input"]]
        reference = opening + row["canonical_solution"]
        tests = (name, reference, inputs, row["atol"])
        return Problem(name, question, checks=(opening, row["entry_point"], tests), hints=hints)
    check_call = f"check({row['entry_point']})" if humaneval else ""
    script = "\n".join([*row.get("test_imports", ()), row["test"], check_call])
    return Problem(name, question, checks=(opening, row.get("entry_point"), script), hints=hints)


def _humaneval_question(row: dict[str, Any]) -> str:
    return f"Complete this Python function.\n```python\n{row['prompt'].strip()}\n```\n{_ASK}"


def _mbpp_question(row: dict[str, Any]) -> str:
    description = row["prompt"].strip().strip('"').strip()
    first_test = row.get("test_list", ())[:1]
    return "\n".join([description, *first_test, _ASK])


def _whole_program(opening: str, answer: str) -> str:
    """The answer after the prompt's code, which brings imports and helpers.

    An answer may be a whole function, or only its body.
    """
    if opening and is_body(answer):
        answer = textwrap.indent(answer, "    ")
    # Python takes these only at the top of a file.
    future_imports = "".join(re.findall(r"^from __future__ .*\n", answer, re.MULTILINE))
    return future_imports + opening + "\n" + answer.replace(future_imports, "", 1)


async def _grade(box: Sandbox, problem: Problem, answer: str) -> bool:
    opening, entry_point, tests = problem.checks
    program = _whole_program(opening, answer)
    if isinstance(tests, str):
        result = await run_harness(box, "evalplus_script", _SCRIPT_SECONDS, program, tests)
    else:
        result = await run_harness(box, "evalplus", _SECONDS, program, entry_point, *tests)
    return result.value is True


def _suite(name: str, hub: str) -> Suite:
    return Suite(
        name=name,
        average="code",
        hub=hub,
        problem=_problem,
        extract=program_in,
        grade=one_by_one(_grade),
        modules=MODULES,
    )


HUMANEVAL = _suite("humaneval+", "evalplus/humanevalplus")
MBPP = _suite("mbpp+", "evalplus/mbppplus")
