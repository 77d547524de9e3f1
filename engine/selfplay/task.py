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

    def key(self) -> bytes:
        """The same for tasks that differ only in their message, or in the white space of their source."""
        source = ["".join(text.split()) for text in (self.program, *self.inputs)]
        return hashlib.blake2b(repr((source, self.outputs)).encode(), digest_size=16).digest()


IDENTITY = Task("def f(x):\n    return x", ("'Hello World'",), ("'Hello World'",))


class Kind(Struct, frozen=True, kw_only=True):
    """All that is particular to one kind of task."""

    name: str
    propose: Mapping[Style, Form[Task]]
    solve: Mapping[Style, Form[str]]
    # Whether an answer solves a valid task.
    grade: Callable[[Judge, Task, str], Awaitable[bool]]
    # A rule of the kind's own that a proposal's inputs must meet before the gates run them.
    accepts: Callable[[Judge, Task], bool] = lambda judge, proposal: True
    # Whether a task has two inputs or more, and not exactly one.
    many_inputs: bool = False
    # Stands in while the buffer is empty.
    identity: Task = IDENTITY
    # If set, the proposer is shown one task of these kinds and keeps its program.
    builds_on: tuple[str, ...] = ()
