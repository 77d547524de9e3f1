"""Reads data from untrusted text, in time about linear in its length.

Python's own parser is kept out of this process: on hostile text it warns, recurses and backtracks, and
the tree that it returns would still have to be checked node by node.
"""

import ast
import math
import re
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection
from decimal import Decimal
from fractions import Fraction
from typing import Any

from sandbox.guest.printer import FACTORIES, INF, MAX_DEPTH, MAX_EXPONENT, MAX_INT_BITS, NotData, TooLarge

MAX_BRACKETS = 2 * MAX_DEPTH + 4  # `deque([` opens two for one level.
MAX_COLLISIONS = 64  # Keys that share a hash make a set quadratic to build.

_TOKEN = re.compile(
    r"""(?: [ \t\f\n] | \\\n | \#[^\n]* )*+
    (?: (?P<string> (?i:rb|br|[rbu])?
            (?: '{3} (?:[^\\]|\\.)*? '{3} | "{3} (?:[^\\]|\\.)*? "{3}
              | '(?!'') (?:[^\\'\n]|\\.)*+ ' | "(?!"") (?:[^\\"\n]|\\.)*+ " ) )
      | (?P<number> 0[xX]\w+ | \.?[0-9] (?:[eE][-+]|[\w.])*+ )
      | (?P<name> \w+ )
      | <class[ ]'(?P<factory> \w+ )'>
      | (?P<mark> . | \Z ) )""",
    re.VERBOSE | re.DOTALL,
)
_CLASS = re.compile(r"^class[ \t]+(\w+)|^(\w+) *= *(?:\w+\.)?(?:namedtuple|NamedTuple|Enum)\(", re.MULTILINE)
_DECIMAL = re.compile(r"[-+]?(?:Infinity|(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]{1,9})?)")
_CONSTANTS = {"None": None, "True": True, "False": False}
_END = ""


def read(text: str) -> object:
    """The value that `text` spells with literals and constructors in their printed form, or NotData."""
    try:
        return _Reader(text, ()).group(_END)
    except NotData:
        raise
    except (ValueError, TypeError, ArithmeticError, SyntaxError) as error:  # Such as an unhashable key.
        raise NotData(str(error)) from None


def is_data(program: str, arguments: str) -> bool:
    """Whether an argument list holds only data and calls, on data, of the program's top-level classes.

    The classes are found by their look. The job makes sure that each really is one before calling it.
    """
    classes = {declared or assigned for declared, assigned in _CLASS.findall(program)}
    try:
        _Reader(arguments, classes).arguments(_END)
    except (ValueError, TypeError, ArithmeticError, SyntaxError):
        return False
    return True


def unix_lines(text: str) -> str:
    """Makes sure that this reader and Python agree on where a comment ends."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _Reader:
    """Recursive descent. `kind` and `token` describe the next token."""

    def __init__(self, text: str, classes: Collection[str]) -> None:
        self.tokens = _TOKEN.finditer(unix_lines(text))
        self.classes = classes
        self.depth = 0
        self.kind = self.token = ""
        self.take()

    def take(self) -> str:
        taken = self.token
        if match := next(self.tokens, None):
            self.kind = match.lastgroup or ""
            self.token = match[self.kind]
        return taken

    def skip(self, mark: str) -> bool:
        if found := self.token == mark:
            self.take()
        return found

    def expect(self, mark: str) -> None:
        if not self.skip(mark):
            raise NotData(f"expected {mark or 'the end'}")

    def more(self, close: str) -> bool:
        """After an item: whether another comes before `close`."""
        if self.skip(","):
            return not self.skip(close)
        self.expect(close)
        return False

    def value(self) -> Any:
        kind = self.kind
        if kind == "string":
            text: Any = _string(self.take())
            while self.kind == "string":
                text += _string(self.take())
            return text
        if kind == "name":
            return self.named(self.take())
        if kind == "number" or self.token in ("-", "+"):
            return self.number()
        match self.take():
            case "[":
                return [] if self.skip("]") else self.items(self.inner(), "]")
            case "(":
                return () if self.skip(")") else self.group(")")
            case "{":
                return {} if self.skip("}") else self.braces()
        raise NotData("expected a value")

    def inner(self, name: str = "") -> Any:
        """A value one level down. `name` is its first token, if that has been taken already."""
        self.depth += 1
        if self.depth > MAX_BRACKETS:
            raise TooLarge("too deeply nested")
        value = self.named(name) if name else self.value()
        self.depth -= 1
        return value

    def items(self, first: Any, close: str) -> list[Any]:
        values = [first]
        while self.more(close):
            values.append(self.inner())
        return values

    def group(self, close: str) -> Any:
        first = self.inner()
        return first if self.skip(close) else tuple(self.items(first, close))

    def braces(self) -> set[Any] | dict[Any, Any]:
        first = self.inner()
        if not self.skip(":"):
            return set(_spread(self.items(first, "}")))
        pairs = [(first, self.inner())]
        while self.more("}"):
            key = self.inner()
            self.expect(":")
            pairs.append((key, self.inner()))
        return _mapping(pairs)

    def number(self) -> Any:
        """A signed number, or the one sum that is a literal: a real plus an imaginary."""
        sign = self.take() if self.kind == "mark" else "+"
        if self.kind == "name" and self.token in ("inf", "float"):
            value = self.inner()
        else:
            value = _number(self.take())
        value = -value if sign == "-" else +value
        if self.token in ("-", "+"):
            sign = self.take()
            imaginary = _number(self.take())
            if type(value) is complex or type(imaginary) is not complex:
                raise NotData("arithmetic is not data")
            return value - imaginary if sign == "-" else value + imaginary
        return value

    def named(self, name: str) -> Any:
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name == "inf":
            return INF
        self.expect("(")
        if name in self.classes:
            self.arguments(")")
            return object()
        if name == "defaultdict":
            return self.defaultdict()
        return _construct(name, *self.arguments(")"))

    def defaultdict(self) -> Any:
        """The only place where a name, or the `<class 'int'>` that Python prints, stands without a call."""
        factory = self.take()
        if factory != "None" and factory not in FACTORIES:
            raise NotData("a defaultdict's factory must be a built-in type or None")
        self.expect(",")
        match self.items(self.inner(), ")"):
            case [mapping] if type(mapping) is dict:
                return defaultdict(FACTORIES.get(factory), mapping)
        raise NotData("this defaultdict is not in printed form")

    def arguments(self, close: str) -> tuple[list[Any], dict[str, Any]]:
        positional: list[Any] = []
        keywords: dict[str, Any] = {}
        more = not self.skip(close)
        while more:
            name = self.take() if self.kind == "name" else ""
            if name.isidentifier() and name not in keywords and self.skip("="):
                keywords[name] = self.inner()
            elif keywords:
                raise NotData("expected a keyword")
            else:
                positional.append(self.inner(name))
            more = self.more(close)
        return positional, keywords


def _construct(name: str, positional: list[Any], keywords: dict[str, Any]) -> Any:
    """Builds only what is already spelled out: no counting, reducing, dropping or converting."""
    kinds = [type(value).__name__ for value in positional]
    match name, kinds, list(keywords):
        case "float", ["str"], [] if positional[0].lower().lstrip("+-") in ("inf", "infinity"):
            return float(*positional)
        case "complex", ["int" | "float", "int" | "float"], []:
            return complex(*positional)
        case "set", [], []:
            return set()
        case "frozenset", [] | ["set"], []:
            return frozenset(*positional)
        case "range", ["int", "int"] | ["int", "int", "int"], []:
            return range(*positional)
        case "deque", [] | ["list"], [] | ["maxlen"]:
            queue = deque(*positional, **keywords)
            if len(queue) == sum(map(len, positional)):
                return queue
        case "Counter", [] | ["dict"], []:
            return Counter(*positional)
        case "OrderedDict", [] | ["dict"], []:
            return OrderedDict(*positional)
        case "OrderedDict", ["list"], [] if all(type(pair) is tuple for pair in positional[0]):
            return OrderedDict(_mapping(*positional))  # As Python 3.11 prints it.
        case "Fraction", ["int", "int"], [] if positional[1] > 0 and math.gcd(*positional) == 1:
            return Fraction(*positional)
        case "Decimal", ["str"], [] if _DECIMAL.fullmatch(positional[0]):
            if abs((decimal := Decimal(*positional)).adjusted()) <= MAX_EXPONENT:
                return decimal
    raise NotData(f"{name[:40]}(...) is not data in printed form")


def _mapping(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    _spread([key for key, _ in pairs])
    return dict(pairs)


def _spread(keys: list[Any]) -> list[Any]:
    if len(keys) > MAX_COLLISIONS and max(Counter(map(hash, keys)).values()) > MAX_COLLISIONS:
        raise TooLarge("too many keys share a hash")
    return keys


def _number(token: str) -> Any:
    if not token.isascii() or not token.removeprefix(".")[:1].isdigit():
        raise NotData("expected a number")
    if token.isdigit() or token[:2].lower() in ("0x", "0o", "0b") or token.replace("_", "").isdigit():
        if len(token) > MAX_INT_BITS or (whole := int(token, 0)).bit_length() > MAX_INT_BITS:
            raise TooLarge(f"an integer of over {MAX_INT_BITS} bits")
        return whole
    return complex(token) if token[-1] in "jJ" else float(token)


def _string(token: str) -> Any:
    if token[0] in "'\"" and token[1] != token[0] and "\\" not in token:
        return token[1:-1]
    with warnings.catch_warnings(action="ignore"):  # An unknown escape such as \d is legal, with a warning.
        return ast.literal_eval(token)
