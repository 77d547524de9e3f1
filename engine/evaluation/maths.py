"""The six math suites: the final answer is extracted, and Math-Verify compares it with the gold one."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from engine.errors import AzrError
from engine.evaluation.math_answers import boxed_answer, count_parts, math_answer
from engine.evaluation.suite import Attempt, NeedsModule, Problem, Suite, run_harness
from engine.support.concurrency import each
from sandbox import Sandbox

_SECONDS = 3  # for each comparison
_SPARE_COMPARISONS = 3  # a job gets time for this many besides its own pairs
_PAIRS_PER_JOB = 32  # comparisons in one job, since the LaTeX parser is slow until it has warmed up
# Math-Verify would read the e of 4.5e33 as Euler's number.
_SCIENTIFIC = re.compile(r"(?<![^\s=])(-?\d++\.?\d*+)[eE]([-+]?\d++)$")
# How the harness reports a part of Math-Verify that failed to load on first use.
_MISSING_MODULE = re.compile(
    r"ImportError: ((?:antlr4|sympy|mpmath|latex2sympy2_extended)(?:\.[a-zA-Z]\w*)+)"
)
# An equal pair that goes first in every job. If it is judged unequal, the grader is broken.
_CONTROL = ("\\frac{1}{2}", "0.5")


def _problem(row: dict[str, Any], number: int) -> Problem:
    gold = _gold_answer(row)
    if not gold:
        raise ValueError("it has no answer")
    name = _problem_id(row, number)
    text = row["problem"] if "problem" in row else row["question"]
    return Problem(name, f"{text}\n\nPut your final answer in \\boxed{{}}.", checks=gold)


def _gold_answer(row: dict[str, Any]) -> str | None:
    if "final_answer" in row:
        answer: str = row["final_answer"][0]
        return answer.replace("$", "").strip()
    if "answer" in row:
        return str(row["answer"])
    return boxed_answer(row["solution"])


def _problem_id(row: dict[str, Any], number: int) -> str:
    for key in ("unique_id", "id", "idx"):
        if key in row:
            return str(row[key])
    return str(number)


def _latex(answer: str) -> str:
    """`answer` with NumPy's names and scientific notation rewritten as LaTeX."""
    answer = answer.replace("np.", "\\")
    return _SCIENTIFIC.sub(r"\1\\times10^{\2}", answer)


async def _grade(box: Sandbox, attempts: Sequence[Attempt]) -> list[bool]:
    pairs = [(_latex(problem.checks), _latex(answer)) for problem, answer in attempts]
    batches = [pairs[start : start + _PAIRS_PER_JOB] for start in range(0, len(pairs), _PAIRS_PER_JOB)]
    verdicts = []
    for batch_verdicts in await each(partial(_compare, box), batches):
        verdicts.extend(batch_verdicts)
    return verdicts


async def _compare(box: Sandbox, pairs: Sequence[tuple[str, str]]) -> list[bool]:
    """Whether each pair of a gold answer and a model's is equal, judged in one job.

    An answer that brings its job down is found by halving, and is wrong.
    """
    cpu_seconds = _SECONDS * (len(pairs) + _SPARE_COMPARISONS)
    result = await run_harness(box, "maths", cpu_seconds, _SECONDS, [_CONTROL, *pairs])
    missing = _MISSING_MODULE.fullmatch(result.text)
    if missing:
        raise NeedsModule(missing[1])
    control_failed = result.text.startswith("[False")
    if control_failed or result.text.startswith(("ImportError", "ModuleNotFoundError")):
        raise AzrError(f"Math-Verify does not work in this sandbox ({' '.join(box.layers)}): {result.text}")
    if isinstance(result.value, list) and len(result.value) == len(pairs) + 1:
        return [verdict is True for verdict in result.value[1:]]
    if len(pairs) == 1:
        return [False]
    middle = len(pairs) // 2
    first_half = await _compare(box, pairs[:middle])
    second_half = await _compare(box, pairs[middle:])
    return first_half + second_half


def _suite(name: str, hub: str, folder: str = "**") -> Suite:
    return Suite(
        name=name,
        average="math",
        hub=hub,
        files=(f"{folder}/*.jsonl", f"{folder}/*.parquet"),
        problem=_problem,
        extract=lambda response, problem: math_answer(response, count_parts(problem.checks)),
        grade=_grade,
        modules=("math_verify", "antlr4.LL1Analyzer"),
        max_tokens=16000,
    )


MATH_SUITES = [
    _suite("math500", "HuggingFaceH4/MATH-500"),
    _suite("aime24", "HuggingFaceH4/aime_2024"),
    _suite("aime25", "math-ai/aime25"),
    _suite("amc23", "math-ai/amc23"),
    _suite("minerva", "math-ai/minervamath"),
    _suite("olympiadbench", "Hothan/OlympiadBench", folder="**/OE_TO_maths_en_COMP"),
]
