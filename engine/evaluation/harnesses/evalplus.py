"""Runs a program and the reference on each of an EvalPlus problem's inputs, and compares by its rules."""

import ast
import json
import math
import signal
import sys
import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

# The paper's limits on one test, which are above EvalPlus's own.
LEAST_SECONDS = 10
TIMES_REFERENCE = 8

# JSON has no tuples. By MBPP problem: for each argument, the depths at which its lists are tuples. The last
# entry holds for the arguments after it.
TUPLES = {
    "0": "2 116 132 143 222 261 273 394 399 421 424 429 470 560 579 596 616 630 726 740 744 809",
    "1": "63 64 70 94 120 237 272 299 400 409 417 438 473 614 780",
    "1,": "75 413 444 753 722",
    ",0": "106 750",
    "0,": "250 307 405 446 617 720 763 808",
    "01": "259 278 401 445",
    "0123456789": "580 615 791",
}
ANY_ORDER = {2, 7, 111, 140, 232, 249, 579, 769}
ONLY_PRESENCE = {"check_str", "text_match_three", "text_starta_endb"}
# Where the wording allows a second reading, its result is right too.
OTHER_READINGS: dict[str, Callable[..., Any]] = {
    "sum_div": lambda _: 0,
    "surface_Area": lambda edge, height: round(edge**2 + 2 * edge * math.hypot(edge / 2, height)),
    "digit_distance_nums": lambda a, b: sum(
        abs(int(x) - int(y))
        for x, y in zip(str(a).zfill(len(str(b))), str(b).zfill(len(str(a))), strict=True)
    ),
}


def f(arguments: str) -> bool:
    program, entry, name, reference, inputs, tolerance = json.loads(arguments)
    number = int(name.removeprefix("Mbpp/")) if name.startswith("Mbpp/") else 0
    sys.set_int_max_str_digits(0)
    theirs = load(reference, entry)
    ours = limited(LEAST_SECONDS, load, program, entry)
    for given in (restore(number, given) for given in inputs):
        start = time.process_time()
        expected = theirs(*deepcopy(given))
        seconds = max(LEAST_SECONDS, TIMES_REFERENCE * (time.process_time() - start))
        result = limited(seconds, ours, *deepcopy(given))
        tolerance = tolerance or 1e-6 * holds_floats(expected)
        if not agrees(number, entry, given, result, expected, tolerance):
            return False
    return True


def load(program: str, entry: str) -> Any:
    """As EvalPlus's sanitizer does, it drops the examples and tests that stand beside the definitions."""
    scope: dict[str, Any] = {}
    tree = ast.parse(program)
    tree.body = [node for node in tree.body if not isinstance(node, ast.Assert | ast.Expr | ast.For | ast.If)]
    exec(compile(tree, "<program>", "exec"), scope)
    return scope[entry]


def limited(seconds: float, function: Callable[..., Any], *arguments: object) -> Any:
    """Past the limit, the timer's signal ends the job."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    result = function(*arguments)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return result


def restore(number: int, given: list[Any]) -> list[Any]:
    if number == 115:
        return [[set(item) if item and isinstance(item, list) else {} for item in given[0]]]
    if number in (124, 252):
        return [*map(float, given[:-1]), complex(given[-1])]
    depths = next((key.split(",") for key, numbers in TUPLES.items() if str(number) in numbers.split()), [""])
    return [with_tuples(value, depths[min(index, len(depths) - 1)]) for index, value in enumerate(given)]


def with_tuples(value: Any, depths: str, depth: int = 0) -> Any:
    if depths and isinstance(value, dict):
        return {key: with_tuples(item, depths, depth + 1) for key, item in value.items()}
    if depths and isinstance(value, list):
        return (tuple if str(depth) in depths else list)(
            with_tuples(item, depths, depth + 1) for item in value
        )
    return value


def holds_floats(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, float) for item in items)


def agrees(number: int, entry: str, given: list[Any], result: Any, expected: Any, tolerance: float) -> bool:
    if not number and entry == "find_zero":  # Any root will do.
        return bool(abs(sum(c * math.pow(result, i) for i, c in enumerate(given[0]))) <= tolerance)
    if number in ANY_ORDER:
        return set(result) == set(expected)
    if number and entry in ONLY_PRESENCE:
        return (result if isinstance(result, bool) else result is not None) == (expected is not None)
    if number == 164 or result == expected:  # EvalPlus takes any result for that one.
        return True
    if number and entry in OTHER_READINGS and result == OTHER_READINGS[entry](*given):
        return True
    alike = type(result) is type(expected) and (
        not isinstance(expected, list | tuple) or len(result) == len(expected)
    )
    return bool(tolerance and alike and np.allclose(result, expected, rtol=1e-7, atol=tolerance))
