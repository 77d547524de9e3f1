"""What a benchmark suite must say of itself, and what the suites have in common."""

import json
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from engine.errors import AzrError
from engine.support.concurrency import each
from sandbox import Result, Sandbox


class NeedsModule(AzrError):
    """A part of the grader loads only on first use, and this sandbox lets a job open no file."""


class Problem(Struct):
    """`checks` is whatever the suite's grader needs. `hints` mark the block with its answer."""

    id: str
    question: str
    checks: Any
    hints: tuple[str, ...] = ()


Attempt = tuple[Problem, str]
Grade = Callable[[Sandbox, Sequence[Attempt]], Awaitable[list[bool]]]


class Suite(Struct, frozen=True, kw_only=True):
    name: str
    # The paper's average that it counts toward, if any.
    average: str | None = None
    # The dataset on the Hugging Face hub, and patterns for its files. The first that matches is used.
    hub: str
    files: tuple[str, ...] = ("**/*.jsonl", "**/*.parquet")
    # From a row in the publisher's format, and its number.
    problem: Callable[[dict[str, Any], int], Problem]
    # The answer in a response, given the problem's hints, or None.
    extract: Callable[[str, Sequence[str]], str | None]
    grade: Grade
    # Loaded into the sandbox ahead, since some systems let a job open no file.
    modules: tuple[str, ...] = ()
    max_tokens: int = 8096


def one_by_one(grade: Callable[[Sandbox, Problem, str], Awaitable[bool]]) -> Grade:
    return lambda box, attempts: each(lambda attempt: grade(box, *attempt), attempts)


async def run_harness(box: Sandbox, name: str, cpu_seconds: float, *arguments: object) -> Result:
    """Calls `f` in one of the files in harnesses/. The import gate is off, and every wall is up."""
    source = repr(json.dumps(arguments))
    if len(source) > box.settings.source_chars:
        raise AzrError(f"A test of over {box.settings.source_chars:,} characters is too large to run.")
    return await box.run(_harness(name), source, cpu_seconds=cpu_seconds, gate=False)


@cache
def _harness(name: str) -> str:
    return (Path(__file__).parent / "harnesses" / f"{name}.py").read_text(encoding="utf-8")
