"""A task, and what a kind of task must be able to do."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping

from msgspec import Struct

from engine.config import Style
from engine.selfplay.judge import Judge
from engine.selfplay.prompts import Form


class Task(Struct, frozen=True):
    """A program that defines `f`, argument lists for it, and what it returns: all as Python source.

    A proposal is a task whose `outputs` the gates have not filled in yet.
    """

    program: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ()
    message: str = ""
    born: int = -1  # the step that proposed it, once it is in a buffer; -1 for a seed

    def key(self) -> bytes:
        """A digest, the same for tasks that differ only in their message or their source's white space."""
        source = ["".join(text.split()) for text in (self.program, *self.inputs)]
        return hashlib.blake2b(repr((source, self.outputs)).encode(), digest_size=16).digest()


IDENTITY = Task("def f(x):\n    return x", ("'Hello World'",), ("'Hello World'",))


async def _outputs(judge: Judge, proposal: Task) -> tuple[str, ...]:
    return await judge.outputs(proposal.program, proposal.inputs)


class Kind(Struct, frozen=True, kw_only=True):
    """All that is particular to one kind of task."""

    name: str
    propose: Mapping[Style, Form[Task]]
    solve: Mapping[Style, Form[str]]
    # Whether an answer solves a valid task.
    grade: Callable[[Judge, Task, str], Awaitable[bool]]
    # A rule of the kind's own that a proposal's inputs must meet before the gates run them.
    accepts: Callable[[Judge, Task], bool] = lambda judge, proposal: True
    # Puts a proposal through the gates, and gives its outputs. Raises `Rejected`.
    run: Callable[[Judge, Task], Awaitable[tuple[str, ...]]] = _outputs
    # Whether a wrong answer at least gives some result, which `selfplay.answers_must_run` asks.
    answer_runs: Callable[[Judge, Task, str], Awaitable[bool]] | None = None
    # Whether the solver answers with an input, so that a rare input is what counts as a surprise.
    answers_input: bool = False
    # Whether a task has two inputs or more, and not exactly one.
    many_inputs: bool = False
    # Stands in while the buffer is empty.
    identity: Task = IDENTITY
    # If set, the proposer is shown one task of these kinds and keeps its program.
    builds_on: tuple[str, ...] = ()

    @property
    def has_plain_outputs(self) -> bool:
        """Whether a task's outputs are simply what `f` returns."""
        return self.run is _outputs
