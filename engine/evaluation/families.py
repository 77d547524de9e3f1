"""Generates small tasks from families of programs, which differ within a family only in their constants."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random

import msgspec

from engine.selfplay.buffer import rng_for
from engine.selfplay.task_file import TaskLine

INDUCTION_INPUTS = 6

_WORDS = ("cat", "moon", "river", "stone", "green", "book", "fish", "garden", "sun", "table", "bird", "water")


def _words(rng: Random) -> list[str]:
    return rng.sample(_WORDS, rng.randint(2, 4))


# What each $name in a family stands for. Every mention is drawn afresh.
_DRAWS: dict[str, Callable[[Random], object]] = {
    "small": lambda rng: rng.randint(2, 4),
    "digit": lambda rng: rng.randint(1, 9),
    "number": lambda rng: rng.randint(4, 20),
    "signed": lambda rng: rng.choice([-1, 1]) * rng.randint(1, 20),
    "numbers": lambda rng: rng.sample(range(1, 10), rng.randint(2, 4)),
    "word": lambda rng: rng.choice(_WORDS),
    "capitals": lambda rng: rng.choice(_WORDS).upper(),
    "padded": lambda rng: f" {rng.choice(_WORDS)} ",
    "words": _words,
    "phrase": lambda rng: " ".join(_words(rng)),
    "table": lambda rng: {word: rng.randint(1, 9) for word in rng.sample(_WORDS, 2)},
}


class Family(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Templates of a program and of its input, and a hint for a solver that must write the program."""

    program: str
    input: str
    message: str

    def draw(self, kind: str, rng: Random, hint: bool = False) -> TaskLine:
        """A task of one of the paper's three kinds."""
        program = _fill(self.program, rng)
        if kind != "induction":
            return TaskLine(kind, program, input=_fill(self.input, rng))
        inputs: dict[str, None] = {}
        while len(inputs) < INDUCTION_INPUTS:
            inputs[_fill(self.input, rng)] = None
        return TaskLine(kind, program, inputs=tuple(inputs), message=self.message if hint else None)


def read_families(path: Path) -> dict[str, Family]:
    return msgspec.toml.decode(path.read_bytes(), type=dict[str, Family])


def generate(families: dict[str, Family], rounds: int) -> Iterator[TaskLine]:
    """In each round, a new task of every family and kind. Half of the induction tasks have a hint."""
    seen = set()
    for round_number in range(rounds):
        for position, (name, family) in enumerate(families.items()):
            for kind in ("deduction", "abduction", "induction"):
                rng = rng_for(0, name, kind, round_number)
                hint = (round_number + position) % 2 == 0
                task = family.draw(kind, rng, hint)
                while repr(task) in seen:
                    task = family.draw(kind, rng, hint)
                seen.add(repr(task))
                yield task


def _fill(template: str, rng: Random) -> str:
    return re.sub(r"\$(\w+)", lambda name: repr(_DRAWS[name[1]](rng)), template)
