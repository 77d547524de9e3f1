"""Tells ordinary values from objects that could lie in a comparison, as by being equal to everything."""

import gc
import types
from collections import Counter, OrderedDict, deque
from decimal import Decimal
from fractions import Fraction
from typing import Any

MADE_IN_C = 1 << 8  # the flag of a type that cannot be changed
SCALARS = (bool, int, float, complex, str, bytes, bytearray, range, Decimal, types.NoneType)
FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType)
VIEWS: tuple[type, ...] = (type({}.keys()), type({}.items()))
CONTAINERS = (list, tuple, set, frozenset, dict, frozendict, deque, OrderedDict, slice, *VIEWS)
# These are written in Python, so a subclass could change what they compare.
WITHOUT_SUBCLASSES = (Counter, Fraction)
# By id, since a class too can be equal to everything.
SCALAR_IDS = {id(kind) for kind in (*SCALARS, *FUNCTIONS)}
CONTAINER_IDS = {id(kind) for kind in CONTAINERS}


def require_plain(value: object) -> None:
    """Raises TypeError unless `value`, and all that it holds, compares by Python's own rules."""
    waiting = [value]
    seen = set()
    while waiting:
        part = waiting.pop()
        kind = type(part)
        if id(kind) in SCALAR_IDS or id(part) in seen:
            continue
        seen.add(id(part))
        comparer = next(base for base in kind.__mro__ if "__eq__" in vars(base))
        if id(comparer) in CONTAINER_IDS or any(kind is exact for exact in WITHOUT_SUBCLASSES):
            waiting += gc.get_referents(part)
        elif id(comparer) not in SCALAR_IDS and not is_inert(part, comparer):
            raise TypeError(f"{kind.__name__} is not plain data")


def is_inert(value: Any, comparer: type) -> bool:
    """Whether `value` is Python's own and equal only to itself, as a function is, or is NumPy's numbers."""
    if not type(value).__flags__ & MADE_IN_C:
        return False
    return comparer is object or (comparer.__module__ == "numpy" and not value.dtype.hasobject)
