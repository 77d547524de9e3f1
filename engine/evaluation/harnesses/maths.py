"""Compares pairs of a gold answer and a model's with Math-Verify. One that runs out of time is wrong."""

import json
import signal
import sys
from typing import Any

import math_verify

TINY = 1e-3
RELATIVE_TOLERANCE = 1e-3


class OutOfTime(BaseException):
    """A comparison has used up its CPU time. It is not an Exception, which Math-Verify would catch."""


class MissingModuleRecorder:
    """The last finder on the import path. It notes what failed to load, which Math-Verify would hide."""

    def __init__(self) -> None:
        self.missing: list[str] = []

    def find_spec(self, name: str, *_: object) -> None:
        if name.startswith(("antlr4.", "sympy.", "mpmath.", "latex2sympy2_extended.")):
            self.missing.append(name)


def interrupt(*_: object) -> None:
    raise OutOfTime


def parse(text: str) -> Any:
    return math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=None)


def tiny_and_apart(gold: list[Any], answer: list[Any]) -> bool:
    """Whether the gold answer is a tiny number that the answer misses.

    Math-Verify rounds to six decimals, by which all tiny numbers are equal.
    """
    if not all(getattr(side[0], "is_comparable", False) for side in (gold, answer)):
        return False
    return bool(0 < abs(gold[0]) < TINY and abs(answer[0] / gold[0] - 1) > RELATIVE_TOLERANCE)


def f(arguments: str) -> list[bool]:
    seconds, pairs = json.loads(arguments)
    signal.signal(signal.SIGPROF, interrupt)
    recorder = MissingModuleRecorder()
    sys.meta_path.append(recorder)
    verdicts = []
    for gold_text, answer_text in pairs:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            gold = parse(gold_text)
            answer = parse(answer_text)
            verified = math_verify.verify(gold, answer, timeout_seconds=None)
            right = verified and not tiny_and_apart(gold, answer)
            signal.setitimer(signal.ITIMER_PROF, 0)
        except OutOfTime, ImportError:
            signal.setitimer(signal.ITIMER_PROF, 0)
            right = False
        verdicts.append(bool(right))
    if recorder.missing:
        raise ImportError(recorder.missing[0])
    return verdicts
