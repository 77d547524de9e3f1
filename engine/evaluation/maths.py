"""The six math suites: the final answer is extracted, and Math-Verify compares it with the gold one."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from engine.errors import AzrError
from engine.evaluation.extraction import boxed, math_answer
from engine.evaluation.suite import Attempt, NeedsModule, Problem, Suite, run_harness
from engine.support.concurrency import each
from sandbox import Sandbox

_SECONDS = 3  # for each comparison
_TOGETHER = 32  # comparisons in one job, since the LaTeX parser is slow until it has warmed up
# Math-Verify would read the e of 4.5e33 as Euler's number.
_SCIENTIFIC = re.compile(r"(?<![^\s=])(-?\d++\.?\d*+)[eE]([-+]?\d++)$")
_LAZY = re.compile(r"ImportError: ((?:antlr4|sympy|mpmath|latex2sympy2_extended)(?:\.[a-zA-Z]\w*)+)")
_CONTROL = ("\\frac{1}{2}", "0.5")


def _problem(row: dict[str, Any], number: int) -> Problem:
    if "final_answer" in row:
        gold = row["final_answer"][0].replace("$", "").strip()
    else:
        gold = str(row["answer"]) if "answer" in row else boxed(row["solution"])
    if not gold:
        raise ValueError("it has no answer")
    name = next((row[key] for key in ("unique_id", "id", "idx") if key in row), number)
    text = row["problem"] if "problem" in row else row["question"]
    return Problem(str(name), f"{text}\n\nPut your final answer in \\boxed{{}}.", gold)


def _latex(answer: str) -> str:
    return _SCIENTIFIC.sub(r"\1\\times10^{\2}", answer.replace("np.", "\\"))


async def _grade(box: Sandbox, attempts: Sequence[Attempt]) -> list[bool]:
    pairs = [(_latex(problem.checks), _latex(answer)) for problem, answer in attempts]
    batches = [pairs[start : start + _TOGETHER] for start in range(0, len(pairs), _TOGETHER)]
    return [verdict for verdicts in await each(partial(_compare, box), batches) for verdict in verdicts]


async def _compare(box: Sandbox, pairs: Sequence[tuple[str, str]]) -> list[bool]:
    """An answer that brings its job down is found by halving, and is wrong."""
    result = await run_harness(box, "maths", _SECONDS * (len(pairs) + 3), _SECONDS, [_CONTROL, *pairs])
    if lazy := _LAZY.fullmatch(result.text):
        raise NeedsModule(lazy[1])
    if result.text.startswith(("ImportError", "ModuleNotFoundError", "[False")):
        raise AzrError(f"Math-Verify does not work in this sandbox ({' '.join(box.layers)}): {result.text}")
    if isinstance(result.value, list) and len(result.value) == len(pairs) + 1:
        return [verdict is True for verdict in result.value[1:]]
    if len(pairs) == 1:
        return [False]
    return await _compare(box, pairs[: len(pairs) // 2]) + await _compare(box, pairs[len(pairs) // 2 :])


MATH_SUITES = [
    Suite(
        name=name,
        average="math",
        hub=hub,
        files=(f"{folder}/*.jsonl", f"{folder}/*.parquet"),
        problem=_problem,
        extract=lambda response, _: math_answer(response),
        grade=_grade,
        modules=("math_verify", "antlr4.LL1Analyzer"),
        max_tokens=16000,
    )
    for name, hub, folder in (
        ("math500", "HuggingFaceH4/MATH-500", "**"),
        ("aime24", "HuggingFaceH4/aime_2024", "**"),
        ("aime25", "math-ai/aime25", "**"),
        ("amc23", "math-ai/amc23", "**"),
        ("minerva", "math-ai/minervamath", "**"),
        ("olympiadbench", "Hothan/OlympiadBench", "**/OE_TO_maths_en_COMP"),
    )
]
