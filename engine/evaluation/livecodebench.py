"""LiveCodeBench's generation suite, release v5: programs that read standard input, and methods."""

import base64
import json
import pickletools
import zlib
from decimal import Decimal, InvalidOperation
from typing import Any

import trio

from engine.errors import AzrError
from engine.evaluation import extraction
from engine.evaluation.suite import Problem, Suite, one_by_one, run_harness
from sandbox import Sandbox

# Its programs may use any name from these modules without an import. Later ones hide earlier ones.
_OPEN = "string re datetime collections heapq bisect copy math random statistics itertools functools operator"
_OPEN += " io sys json builtins typing"
PRELUDE = "".join(f"from {name} import *\n" for name in _OPEN.split())
PRELUDE += f"import {', '.join(_OPEN.split())}\nsys.setrecursionlimit(50000)\n"
MODULES = (*_OPEN.split(), "ast", "threading", "hashlib", "signal", "time", "numpy")

_SECONDS = 6
_MOST_BYTES = 1 << 30  # of one problem's private tests
_INERT = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "LONG_BINPUT", "PUT", "STOP"}


def _problem(row: dict[str, Any], _: int) -> Problem:
    form = "Write a Python program that reads standard input and prints the answer."
    if row["starter_code"]:
        form = f"Complete this code.\n```python\n{row['starter_code']}\n```"
    method = json.loads(row["metadata"] or "{}").get("func_name")
    question = f"{row['question_content']}\n\n{form}\nGive the whole solution in one fenced block."
    checks = method, row["public_test_cases"], row["private_test_cases"]
    hints = (f"def {method}",) if method else ("input(", "stdin", "open(0")
    return Problem(str(row["question_id"]), question, checks, hints)


def read_tests(text: str) -> list[dict[str, str]]:
    """JSON, or a compressed pickle of a string of JSON. The pickle is only disassembled, never loaded."""
    if not text.lstrip().startswith("["):
        inflater = zlib.decompressobj()
        pickled = inflater.decompress(base64.b64decode(text), _MOST_BYTES)
        if not inflater.eof:
            raise ValueError(f"they are cut off, or take over {_MOST_BYTES:,} bytes")
        content = [(op.name, value) for op, value, _ in pickletools.genops(pickled) if op.name not in _INERT]
        if len(content) != 1 or "UNICODE" not in content[0][0]:
            raise ValueError("the pickle holds more than one string")
        text = str(content[0][1])
    return [{"input": test["input"], "output": test["output"]} for test in json.loads(text)]


async def _grade(box: Sandbox, problem: Problem, program: str) -> bool:
    """Each test is a job of its own, and its expected output stays out here."""
    method, *sources = problem.checks
    for source in sources:
        try:
            tests = await trio.to_thread.run_sync(read_tests, source)
        except (ValueError, zlib.error, KeyError, TypeError) as error:
            raise AzrError(f"Cannot read the tests of livecodebench problem {problem.id}: {error}.") from None
        for test in tests:
            result = await run_harness(
                box, "livecodebench", _SECONDS, PRELUDE, program, method, test["input"]
            )
            same = _same_value if method else _same_lines
            if not isinstance(result.value, str) or not await trio.to_thread.run_sync(
                same, result.value, test["output"]
            ):
                return False
    return True


def _same_value(returned: str, expected: str) -> bool:
    try:
        return bool(json.loads(returned) == json.loads(expected))
    except (ValueError, RecursionError):
        return False


def _same_lines(printed: str, expected: str) -> bool:
    """Line by line, as text or else as exact numbers."""
    ours, theirs = ([line.strip() for line in text.strip().split("\n")] for text in (printed, expected))
    try:
        return len(ours) == len(theirs) and all(
            a == b or list(map(Decimal, a.split())) == list(map(Decimal, b.split()))
            for a, b in zip(ours, theirs, strict=True)
        )
    except InvalidOperation:
        return False


LIVECODEBENCH = Suite(
    name="livecodebench",
    average="code",
    hub="livecodebench/code_generation_lite",
    files=("test.jsonl|test[2-5].jsonl",),
    problem=_problem,
    extract=extraction.program,
    grade=one_by_one(_grade),
    modules=MODULES,
)
