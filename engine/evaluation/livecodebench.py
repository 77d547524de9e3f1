"""LiveCodeBench's generation suite, release v5: programs that read standard input, and methods."""

import base64
import json
import pickletools
import zlib
from decimal import Decimal, InvalidOperation
from typing import Any

import trio

from engine.errors import AzrError
from engine.evaluation.code_answers import program_in
from engine.evaluation.suite import Problem, Suite, one_by_one, run_harness
from sandbox import Sandbox

# Its programs may use any name from these modules without an import. Later ones hide earlier ones.
_STAR_IMPORTED = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json", "builtins", "typing"),
)
PRELUDE = (
    "".join(f"from {name} import *\n" for name in _STAR_IMPORTED)
    + f"import {', '.join(_STAR_IMPORTED)}\n"
    + "sys.setrecursionlimit(50000)\n"
)
MODULES = (
    *_STAR_IMPORTED,
    *("ast", "atexit", "concurrent.futures.thread", "hashlib", "resource", "signal", "threading", "time"),
    "numpy",
)

_SECONDS = 6  # for each test
_MOST_BYTES = 1 << 30  # of one problem's private tests
# The pickle opcodes that build no value.
_INERT = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "LONG_BINPUT", "PUT", "STOP"}


def _problem(row: dict[str, Any], _: int) -> Problem:
    if row["starter_code"]:
        form = f"Complete this code.\n```python\n{row['starter_code']}\n```"
    else:
        form = "Write a Python program that reads standard input and prints the answer."
    method = json.loads(row["metadata"] or "{}").get("func_name")
    question = f"{row['question_content']}\n\n{form}\nGive the whole solution in one fenced block."
    checks = (method, row["public_test_cases"], row["private_test_cases"])
    hints = (f"def {method}",) if method else ("input(", "stdin", "open(0")
    return Problem(str(row["question_id"]), question, checks, hints)


def read_tests(text: str) -> list[dict[str, str]]:
    """Each test's input and output, from JSON or from a compressed pickle of a string of JSON."""
    if not text.lstrip().startswith("["):
        text = _pickled_string(_decompress(text))
    return [{"input": test["input"], "output": test["output"]} for test in json.loads(text)]


def _decompress(text: str) -> bytes:
    inflater = zlib.decompressobj()
    inflated = inflater.decompress(base64.b64decode(text), _MOST_BYTES)
    if not inflater.eof:
        raise ValueError(f"they are cut off, or take over {_MOST_BYTES:,} bytes")
    return inflated


def _pickled_string(pickled: bytes) -> str:
    """The one string in a pickle. The pickle is only disassembled, never loaded."""
    content = [(op.name, value) for op, value, _ in pickletools.genops(pickled) if op.name not in _INERT]
    if len(content) == 1:
        [(opcode, value)] = content
        if "UNICODE" in opcode:
            return str(value)
    raise ValueError("the pickle holds more than one string")


async def _grade(box: Sandbox, problem: Problem, program: str) -> bool:
    """Whether `program` passes the public tests and then the private ones."""
    method, *sources = problem.checks
    for source in sources:
        try:
            tests = await trio.to_thread.run_sync(read_tests, source)
        except (ValueError, zlib.error, KeyError, TypeError) as error:
            raise AzrError(f"Cannot read the tests of livecodebench problem {problem.id}: {error}.") from None
        for test in tests:
            if not await _passes(box, program, method, test):
                return False
    return True


async def _passes(box: Sandbox, program: str, method: str | None, test: dict[str, str]) -> bool:
    """Runs one test as a job of its own. The expected output stays outside the sandbox."""
    stdin = test["input"].encode()
    result = await run_harness(box, "livecodebench", _SECONDS, PRELUDE, program, method, stdin=stdin)
    if not isinstance(result.value, str):
        return False
    if method:
        return await trio.to_thread.run_sync(_same_value, result.value, test["output"])
    return await trio.to_thread.run_sync(_same_lines, result.printed.decode(errors="replace"), test["output"])


def _same_value(returned: str, expected: str) -> bool:
    try:
        return bool(json.loads(returned) == json.loads(expected))
    except ValueError, RecursionError:
        return False


def _same_lines(printed: str, expected: str) -> bool:
    """Compares two outputs line by line, as text or else as exact numbers."""
    printed_lines = _stripped_lines(printed)
    expected_lines = _stripped_lines(expected)
    if len(printed_lines) != len(expected_lines):
        return False
    try:
        for printed_line, expected_line in zip(printed_lines, expected_lines, strict=True):
            if printed_line != expected_line and _numbers(printed_line) != _numbers(expected_line):
                return False
    except InvalidOperation:
        return False
    return True


def _stripped_lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().split("\n")]


def _numbers(line: str) -> list[Decimal]:
    return [Decimal(word) for word in line.split()]


LIVECODEBENCH = Suite(
    name="livecodebench",
    average="code",
    hub="livecodebench/code_generation_lite",
    files=("test.jsonl|test[2-5].jsonl",),
    problem=_problem,
    extract=program_in,
    grade=one_by_one(_grade),
    modules=MODULES,
)
