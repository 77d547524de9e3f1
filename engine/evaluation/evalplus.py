"""HumanEval+ and MBPP+. A program must agree with the reference on every base and extra input."""

import re
from typing import Any

from engine.evaluation import extraction
from engine.evaluation.livecodebench import MODULES
from engine.evaluation.suite import Problem, Suite, one_by_one, run_harness
from sandbox import Sandbox

_SECONDS = 300  # for all of a problem's tests, and the reference's runs of them
_SCRIPT_SECONDS = 60
_ASK = "Give the whole function, with its imports, in one fenced block."


def _problem(row: dict[str, Any], _: int) -> Problem:
    """The release files hold inputs. The hub's copy holds a script with the same tests written out."""
    name = f"Mbpp/{row['task_id']}" if isinstance(row["task_id"], int) else row["task_id"]
    humaneval = name.startswith("HumanEval")
    if humaneval:
        question = f"Complete this Python function.\n```python\n{row['prompt'].strip()}\n```\n{_ASK}"
    else:
        question = "\n".join([row["prompt"].strip().strip('"').strip(), *row.get("test_list", ())[:1], _ASK])
    opening = row["prompt"] if humaneval else ""
    hints = (f"def {row['entry_point']}(",) if "entry_point" in row else ()
    if "plus_input" in row:
        inputs = [*row["base_input"], *row["plus_input"]]
        tests = (name, opening + row["canonical_solution"], inputs, row["atol"])
        return Problem(name, question, (opening, row["entry_point"], tests), hints)
    script = "\n".join(
        [*row.get("test_imports", ()), row["test"], f"check({row['entry_point']})" if humaneval else ""]
    )
    return Problem(name, question, (opening, row.get("entry_point"), script), hints)


async def _grade(box: Sandbox, problem: Problem, program: str) -> bool:
    opening, entry, tests = problem.checks
    # The prompt brings imports and helpers. An answer may be a whole function, or only its body.
    whole = not opening or re.search(rf"^def {entry}\b", program, re.MULTILINE)
    future = "".join(re.findall(r"^from __future__ .*\n", program, re.MULTILINE))
    program = future + opening + ("\n" if whole else "") + program.replace(future, "", 1)
    if isinstance(tests, str):
        return (await run_harness(box, "script", _SCRIPT_SECONDS, f"{program}\n{tests}")).value is True
    return (await run_harness(box, "evalplus", _SECONDS, program, entry, *tests)).value is True


def _suite(name: str, hub: str) -> Suite:
    grade = one_by_one(_grade)
    return Suite(
        name=name,
        average="code",
        hub=hub,
        problem=_problem,
        extract=extraction.program,
        grade=grade,
        modules=MODULES,
    )


HUMANEVAL = _suite("humaneval+", "evalplus/humanevalplus")
MBPP = _suite("mbpp+", "evalplus/mbppplus")
