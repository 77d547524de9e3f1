"""Compares pairs of a gold answer and a model's with Math-Verify. One that runs out of time is wrong."""

import json
import signal
import sys
from typing import Any

import math_verify


class OutOfTime(BaseException):
    """Not an Exception, which Math-Verify would catch."""


class Witness:
    """The last finder on the import path. It notes what failed to load, which Math-Verify would hide."""

    def __init__(self) -> None:
        self.missing: list[str] = []

    def find_spec(self, name: str, *_: object) -> None:
        if name.startswith(("antlr4.", "sympy.", "mpmath.", "latex2sympy2_extended.")):
            self.missing.append(name)


def interrupt(*_: object) -> None:
    raise OutOfTime


def tiny_and_apart(gold: list[Any], answer: list[Any]) -> bool:
    """Math-Verify rounds to six decimals, by which all tiny numbers are equal."""
    if not all(getattr(side[0], "is_comparable", False) for side in (gold, answer)):
        return False
    return bool(0 < abs(gold[0]) < 1e-3 and abs(answer[0] / gold[0] - 1) > 1e-3)


def f(arguments: str) -> list[bool]:
    seconds, pairs = json.loads(arguments)
    signal.signal(signal.SIGPROF, interrupt)
    witness = Witness()
    verdicts = []
    sys.meta_path.append(witness)
    for pair in pairs:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            gold, answer = (math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=None) for text in pair)
            right = math_verify.verify(gold, answer, timeout_seconds=None) and not tiny_and_apart(
                gold, answer
            )
            signal.setitimer(signal.ITIMER_PROF, 0)
        except (OutOfTime, ImportError):
            signal.setitimer(signal.ITIMER_PROF, 0)
            right = False
        verdicts.append(bool(right))
    if witness.missing:
        raise ImportError(witness.missing[0])
    return verdicts
