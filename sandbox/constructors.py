"""The constructors that data may call.

They build only what is already spelled out: no counting, reducing, dropping or converting.
"""

import math
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Collection
from decimal import Decimal
from fractions import Fraction
from typing import Any

from sandbox.guest.printer import MAX_EXPONENT, NotData, TooLarge

MAX_COLLISIONS = 64  # Keys that share a hash make a set quadratic to build.

_DECIMAL = re.compile(r"[-+]?(?:Infinity|(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]{1,9})?)")
_FRACTION = re.compile(r"-?[0-9]++(?:/[0-9]++)?")
_MAPPINGS = {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}
_EMPTY = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_QUOTED_NAME_CHARS = 40  # How much of a name an error message repeats.


def construct(name: str, positional: list[Any], keywords: dict[str, Any]) -> Any:
    """The value of a constructor's call, or NotData."""
    kinds = [type(value).__name__ for value in positional]
    match name, kinds, list(keywords):
        case "float", ["str"], [] if positional[0].lower().lstrip("+-") in ("inf", "infinity"):
            return float(*positional)
        case "complex", ["int" | "float", "int" | "float"], []:
            return complex(*positional)
        case "list" | "tuple" | "set" | "frozenset", [], []:
            return _EMPTY[name]()
        case "set" | "frozenset", ["set" | "list" | "tuple"], []:
            members = distinct_set(*positional)
            if len(members) == len(positional[0]):
                return members if name == "set" else frozenset(members)
        case "range", ["int"] | ["int", "int"] | ["int", "int", "int"], []:
            return range(*positional)
        case "deque", [] | ["list" | "tuple"] | ["list" | "tuple", "int"], [] | ["maxlen"]:
            queue = deque(*positional, **keywords)
            if not positional or len(queue) == len(positional[0]):  # Or `maxlen` has dropped some.
                return queue
        case ("dict" | "Counter" | "OrderedDict", [], _) | ("dict" | "Counter" | "OrderedDict", ["dict"], []):
            return _MAPPINGS[name](*positional, **keywords)
        case "dict" | "OrderedDict", ["list"], [] if all(type(pair) is tuple for pair in positional[0]):
            return _MAPPINGS[name](mapping(*positional))
        case "Fraction", ["int"], []:
            return Fraction(*positional)
        case "Fraction", ["int", "int"], [] if positional[1] > 0 and math.gcd(*positional) == 1:
            return Fraction(*positional)
        case "Fraction", ["str"], [] if _FRACTION.fullmatch(positional[0]):
            return construct(name, [int(part) for part in positional[0].split("/")], {})
        case "Decimal", ["str" | "int"], [] if _DECIMAL.fullmatch(str(positional[0])):
            decimal = Decimal(*positional)
            if abs(decimal.adjusted()) <= MAX_EXPONENT:
                return decimal
    raise NotData(f"this call of {name[:_QUOTED_NAME_CHARS]} is not data")


def distinct_set(members: Collection[Any]) -> set[Any]:
    _check_collisions(members)
    return set(members)


def mapping(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    _check_collisions([key for key, _ in pairs])
    return dict(pairs)


def _check_collisions(keys: Collection[Any]) -> None:
    if len(keys) <= MAX_COLLISIONS:
        return
    keys_per_hash = Counter(map(hash, keys))
    if max(keys_per_hash.values()) > MAX_COLLISIONS:
        raise TooLarge("too many keys share a hash")
