"""Runs a program and the reference on each of an EvalPlus problem's inputs, and compares by its rules."""

import json
import math
import operator
import signal
import sys
import time
from collections.abc import Callable
from copy import deepcopy
from functools import reduce
from typing import Any

import numpy as np

from engine.evaluation.harnesses.definitions import load
from engine.evaluation.harnesses.plainness import require_plain
from engine.evaluation.harnesses.surroundings import imitate_plain_python

# The paper's limits on one test, which are above EvalPlus's own.
LEAST_SECONDS = 10
TIMES_REFERENCE = 8

FLOAT_TOLERANCE = 1e-6  # For a problem that sets none, from the first test that expects floats on.
RELATIVE_TOLERANCE = 1e-7

# JSON has no tuples, so this says which lists are tuples in which MBPP problems. A key has an entry for each
# argument, between commas, whose digits are the depths at which lists are tuples. The last entry holds for
# the arguments after it: "1," means depth 1 of the first argument, and nowhere in the others.
TUPLES = {
    "0": "2 116 132 143 222 261 273 394 399 421 424 429 470 560 579 596 616 630 726 740 744 809",
    "1": "63 64 70 94 120 237 272 299 400 409 417 438 473 614 780",
    "1,": "75 413 444 753 722",
    ",0": "106 750",
    "0,": "250 307 405 446 617 720 763 808",
    "01": "259 278 401 445",
    "0123456789": "580 615 791",
}
# The MBPP problems with other arguments that JSON cannot hold.
TAKES_SETS = 115
TAKES_COMPLEX = (124, 252)

# The MBPP problems whose results are not simply compared with `==`.
ANY_RESULT = 164
ANY_ORDER = {2, 7, 111, 140, 232, 249, 579, 769}
ONLY_PRESENCE = {"check_str", "text_match_three", "text_starta_endb"}


def surface_area(edge: float, height: float) -> int:
    return round(edge**2 + 2 * edge * math.hypot(edge / 2, height))


def padded_digit_distance(first: int, second: int) -> int:
    width = max(len(str(first)), len(str(second)))
    digit_pairs = zip(str(first).zfill(width), str(second).zfill(width), strict=True)
    return sum(abs(int(left) - int(right)) for left, right in digit_pairs)


# Where the wording allows a second reading, its result is right too.
OTHER_READINGS: dict[str, Callable[..., Any]] = {
    "sum_div": lambda _: 0,
    "surface_Area": surface_area,
    "digit_distance_nums": padded_digit_distance,
}


def f(arguments: str) -> bool:
    program, entry_point, name, reference, inputs, tolerance = json.loads(arguments)
    mbpp_number = int(name.removeprefix("Mbpp/")) if name.startswith("Mbpp/") else 0  # HumanEval's have none.
    sys.set_int_max_str_digits(0)
    imitate_plain_python()
    reference_function = load(reference)[entry_point]
    program_function = load(program)[entry_point]
    for json_input in inputs:
        test_input = restore_types(mbpp_number, json_input)
        start = time.process_time()
        expected = reference_function(*deepcopy(test_input))
        reference_seconds = time.process_time() - start
        seconds = max(LEAST_SECONDS, TIMES_REFERENCE * reference_seconds)
        result = call_with_limit(seconds, program_function, *deepcopy(test_input))
        if mbpp_number in ANY_ORDER:
            result = list(result)
        require_plain(result)
        if not tolerance:
            tolerance = FLOAT_TOLERANCE if holds_floats(expected) else 0.0
        if not agrees(mbpp_number, entry_point, test_input, result, expected, tolerance):
            return False
    return True


def call_with_limit(seconds: float, function: Callable[..., Any], *arguments: object) -> Any:
    """Calls `function` with a limit on its CPU time. Past the limit, the timer's signal ends the job."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    result = function(*arguments)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return result


def restore_types(mbpp_number: int, test_input: list[Any]) -> list[Any]:
    """One test's arguments with the sets, complex numbers and tuples that JSON could not hold."""
    if mbpp_number == TAKES_SETS:
        return [[set(item) if item and isinstance(item, list) else {} for item in test_input[0]]]
    if mbpp_number in TAKES_COMPLEX:
        return [*map(float, test_input[:-1]), complex(test_input[-1])]
    depths = tuple_depths(mbpp_number)
    last = len(depths) - 1
    return [with_tuples(value, depths[min(index, last)]) for index, value in enumerate(test_input)]


def tuple_depths(mbpp_number: int) -> list[str]:
    """The entries of a problem's key in TUPLES."""
    for key, numbers in TUPLES.items():
        if str(mbpp_number) in numbers.split():
            return key.split(",")
    return [""]


def with_tuples(value: Any, depths: str, depth: int = 0) -> Any:
    """`value` with its lists at `depths` turned into tuples."""
    if not depths:
        return value
    if isinstance(value, dict):
        return {key: with_tuples(item, depths, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        items = [with_tuples(item, depths, depth + 1) for item in value]
        return tuple(items) if str(depth) in depths else items
    return value


def holds_floats(value: Any) -> bool:
    """Whether `value` is a float, or a list or tuple of one or more floats and nothing else."""
    if isinstance(value, list | tuple) and value:
        return all(isinstance(item, float) for item in value)
    return isinstance(value, float)


def agrees(
    mbpp_number: int, entry_point: str, test_input: list[Any], result: Any, expected: Any, tolerance: float
) -> bool:
    """Whether EvalPlus takes `result` where the reference gave `expected`."""
    mbpp = mbpp_number != 0
    if not mbpp and entry_point == "find_zero":  # Any root will do.
        return bool(result == expected) or is_root(test_input[0], result, tolerance)
    if mbpp_number in ANY_ORDER:
        return set(result) == set(expected)
    if mbpp and entry_point in ONLY_PRESENCE:
        found = result if isinstance(result, bool) else result is not None
        return found == (expected is not None)
    if mbpp_number == ANY_RESULT or result == expected:
        return True
    if mbpp and entry_point in OTHER_READINGS and result == OTHER_READINGS[entry_point](*test_input):
        return True
    return is_close(result, expected, tolerance)


def is_root(coefficients: list[float], x: float, tolerance: float) -> bool:
    """Whether a polynomial is near 0 at `x`, by `sum` or by plain addition, for which the tests were made."""
    terms = [coefficient * math.pow(x, power) for power, coefficient in enumerate(coefficients)]
    return abs(sum(terms)) <= tolerance or abs(reduce(operator.add, terms)) <= tolerance


def is_close(result: Any, expected: Any, tolerance: float) -> bool:
    """Whether two values of the same type and length differ by no more than a tolerance that is set."""
    if not tolerance or type(result) is not type(expected):
        return False
    if isinstance(expected, list | tuple) and len(result) != len(expected):
        return False
    return bool(np.allclose(result, expected, rtol=RELATIVE_TOLERANCE, atol=tolerance))
