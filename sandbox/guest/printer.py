"""The one printer of data. What it writes is Python source, and `sandbox.reader` reads all of it."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

INF = float("inf")
MAX_DEPTH = 64
MAX_INT_BITS = 14_000  # Just under the 4,300 digits that Python converts to and from text.
MAX_EXPONENT = 4_000
COUNTER_DEPTH = 16  # `==` on Counters compares each value twice, so nesting them doubles its cost each time.

# What a defaultdict's factory may be.
FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict)}
# The data types that are not built in, and their modules.
LIBRARY_TYPES = {
    "deque": "collections",
    "Counter": "collections",
    "OrderedDict": "collections",
    "defaultdict": "collections",
    "Fraction": "fractions",
    "Decimal": "decimal",
}


class NotData(ValueError):
    """A value, or a text, is not data."""


class TooLarge(NotData):
    """A value, or a text, is over a limit on size or nesting."""


def write(value: object, limit: int = sys.maxsize) -> str:
    """The printed form of `value`, in at most `limit` characters and the same under every hash seed.

    Types must match exactly, since a subclass can redefine equality. NaN is not data.
    """
    text = _Printer(limit).write(value, 0)
    if len(text) > limit:
        raise TooLarge(f"over {limit} characters")
    return text


class _Printer:
    """Prints one value, and gives up once it has used more than `room` characters."""

    def __init__(self, room: int) -> None:
        # Never more than the true length is charged. It stops a value that shares its parts from exploding.
        self.room = room

    def write(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind is str or kind is bytes:
            self.room -= 1 + len(value)
        else:
            self.room -= 1
        if self.room < 0 or depth > MAX_DEPTH:
            raise TooLarge("too long or too deeply nested")
        if kind is str or kind is bool or kind is bytes or value is None:
            return repr(value)
        if kind is int:
            if value.bit_length() > MAX_INT_BITS:
                raise TooLarge(f"an integer of over {MAX_INT_BITS} bits")
            self.room -= value.bit_length() // 4  # A digit holds less than four bits.
            return repr(value)
        if kind is list:
            return f"[{self.items(value, depth)}]"
        if kind is tuple:
            comma = "," if len(value) == 1 else ""
            return f"({self.items(value, depth)}{comma})"
        if kind is dict:
            return self.pairs(value, depth)
        if kind is set:
            return self.members(value, depth) if value else "set()"
        if kind is float:
            return _real(value)
        if kind is complex:
            return _complex(value)
        return f"{kind.__name__}({self.arguments(value, depth)})"

    def arguments(self, value: Any, depth: int) -> str:
        """What goes between the brackets of a type that prints as a call."""
        kind = type(value)
        if kind is frozenset:
            return self.members(value, depth) if value else ""
        if kind is range:
            if value.step == 1:
                return self.items((value.start, value.stop), depth)
            return self.items((value.start, value.stop, value.step), depth)
        name = kind.__name__
        # A program's own class may have the name of a library type.
        module = sys.modules.get(LIBRARY_TYPES.get(name, ""))
        if kind is not getattr(module, name, None):
            raise NotData(f"{name} is not data")
        match name:
            case "deque":
                maxlen = "" if value.maxlen is None else f", maxlen={value.maxlen}"
                return f"[{self.items(value, depth)}]{maxlen}"
            case "Counter":
                return self.pairs(value, depth + COUNTER_DEPTH - 1) if value else ""
            case "OrderedDict":
                return self.pairs(value, depth) if value else ""
            case "defaultdict":
                return f"{_factory_name(value.default_factory)}, {self.pairs(value, depth)}"
            case "Fraction":
                return self.items((value.numerator, value.denominator), depth)
        # Of the library types, only Decimal is left.
        if value.is_nan():
            raise NotData("NaN equals nothing")
        if abs(value.adjusted()) > MAX_EXPONENT:
            raise TooLarge(f"an exponent of over {MAX_EXPONENT}")
        return self.write(str(value), depth)

    def items(self, values: Iterable[object], depth: int) -> str:
        return ", ".join([self.write(value, depth + 1) for value in values])

    def pairs(self, mapping: dict[object, object], depth: int) -> str:
        pairs = [
            f"{self.write(key, depth + 1)}: {self.write(item, depth + 1)}" for key, item in mapping.items()
        ]
        return "{" + ", ".join(pairs) + "}"

    def members(self, values: Iterable[Any], depth: int) -> str:
        """A set's members in a fixed order: numbers by value, then the rest by their text."""
        ranked = []
        for value in values:
            rank = value if type(value) in (int, float) else INF
            ranked.append((rank, self.write(value, depth + 1)))
        ranked.sort()
        return "{" + ", ".join([text for _, text in ranked]) + "}"


def _factory_name(factory: object) -> str:
    """The name of a defaultdict's factory. One that is not in FACTORIES prints as None."""
    for name, kind in FACTORIES.items():
        if kind is factory:
            return name
    return "None"


def _complex(value: complex) -> str:
    # Adding zero turns a negative zero, which a literal cannot spell here, into a positive one.
    real = value.real + 0.0
    imag = value.imag + 0.0
    if abs(real) < INF and abs(imag) < INF:
        return repr(complex(real, imag))
    return f"complex({_real(real)}, {_real(imag)})"


def _real(value: float) -> str:
    if value != value:
        raise NotData("NaN equals nothing")
    return f"float('{value}')" if abs(value) == INF else repr(value)
