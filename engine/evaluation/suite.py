"""What a benchmark suite must say of itself, and what the suites have in common."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from engine.config import SelfPlay, Style
from engine.errors import AzrError
from engine.selfplay.prompts import Form
from engine.support.concurrency import each
from sandbox import Result, Sandbox

_IMPORT_OF_HARNESS = re.compile(r"^from engine\.evaluation\.harnesses\.(\w+) import .*$", re.MULTILINE)


class NeedsModule(AzrError):
    """A part of the grader loads only on first use, and this sandbox lets a job open no file."""


class Posed(Struct, kw_only=True):
    """A problem as self-play would put it, with the reader of a response."""

    text: str
    is_script: bool  # plain text to continue, and not a question, which gets the frame
    stop: tuple[str, ...]
    read: Callable[[str], str | None]

    @classmethod
    def by(cls, form: Form[str], settings: SelfPlay, **values: object) -> Self:
        return cls(
            text=form.render(settings, **values),
            is_script=settings.style == "compact",
            stop=form.stop,
            read=lambda reply: form.read(reply, settings),
        )


class Problem(Struct):
    """One question of a suite.

    `checks` is whatever the suite's grader needs. `hints` are texts that mark the block with its answer.
    """

    id: str
    question: str
    checks: Any
    hints: tuple[str, ...] = ()
    posed: dict[Style, Posed] = {}  # In these styles, it takes the place of `question`.
    part: str | None = None  # Each part of a suite also gets a score of its own.


# A problem, and the answer that was extracted from a response to it.
Attempt = tuple[Problem, str]
# Says of each attempt whether it is right.
Grade = Callable[[Sandbox, Sequence[Attempt]], Awaitable[list[bool]]]


class Suite(Struct, frozen=True, kw_only=True):
    """A benchmark: where its problems are, and how an answer is found and graded."""

    name: str
    # The paper's average that it counts toward, if any.
    average: str | None = None
    # The dataset on the Hugging Face hub, and patterns for its files. The first that matches is used.
    hub: str
    files: tuple[str, ...] = ("**/*.jsonl", "**/*.parquet")
    # From a row in the publisher's format, and its number.
    problem: Callable[[dict[str, Any], int], Problem]
    # The answer in a response to a problem, or None.
    extract: Callable[[str, Problem], str | None]
    grade: Grade
    # Loaded into the sandbox ahead, since some systems let a job open no file.
    modules: tuple[str, ...] = ()
    max_tokens: int = 8096


class LoadedSuite(Struct, kw_only=True):
    """Problems, and how they are graded. If it is `partial`, the suite has more than these."""

    name: str
    problems: list[Problem]
    partial: bool = False
    max_tokens: int
    grade: Grade
    # How an answer is found, unless every problem is posed with a reader of its own.
    extract: Callable[[str, Problem], str | None] = lambda response, problem: None
    # For a benchmark's roomier sandbox. None: answers are graded in training's.
    modules: tuple[str, ...] | None = None

    def read(self, response: str, problem: Problem, style: Style) -> str | None:
        """The answer in a response to a problem that was asked in this style."""
        posed = problem.posed.get(style)
        return posed.read(response) if posed else self.extract(response, problem)


def one_by_one(grade: Callable[[Sandbox, Problem, str], Awaitable[bool]]) -> Grade:
    """Turns a grader of one answer into a suite's grader, which runs it on all the attempts at once."""

    async def grade_all(box: Sandbox, attempts: Sequence[Attempt]) -> list[bool]:
        return await each(lambda attempt: grade(box, *attempt), attempts)

    return grade_all


async def run_harness(
    box: Sandbox, name: str, cpu_seconds: float, *arguments: object, stdin: bytes | None = None
) -> Result:
    """Calls `f` in one of the files in harnesses/. The import gate is off, and every wall is up."""
    argument_text = repr(json.dumps(arguments))
    if len(argument_text) > box.settings.source_chars:
        raise AzrError(f"A test of over {box.settings.source_chars:,} characters is too large to run.")
    return await box.run(
        _harness_source(name), argument_text, cpu_seconds=cpu_seconds, gate=False, stdin=stdin
    )


@cache
def _harness_source(name: str) -> str:
    """A harness's source, with that of each other one that it imports."""
    source = (Path(__file__).parent / "harnesses" / f"{name}.py").read_text(encoding="utf-8")
    return _IMPORT_OF_HARNESS.sub(lambda match: _harness_source(match[1]), source)
