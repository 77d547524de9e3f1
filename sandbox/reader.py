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
# A top-level class: a class statement, or a name bound to a named tuple or an enum.
_CLASS = re.compile(r"^class[ \t]+(\w+)|^(\w+) *= *(?:\w+\.)?(?:namedtuple|NamedTuple|Enum)\(", re.MULTILINE)
_DECIMAL = re.compile(r"[-+]?(?:Infinity|(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]{1,9})?)")
_CONSTANTS = {"None": None, "True": True, "False": False}
_END = ""  # The token at the end of the text.
_QUOTED_NAME_CHARS = 40  # How much of a name an error message repeats.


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
    """`text` with Unix line ends, so that this reader and Python agree on where a comment ends."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _Reader:
    """A parser of data, by recursive descent.

    `token` is the text of the next token, and `kind` is its group in `_TOKEN`. `classes` names the program's
    own classes, which the text may call.
    """

    def __init__(self, text: str, classes: Collection[str]) -> None:
        self.tokens = _TOKEN.finditer(unix_lines(text))
        self.classes = classes
        self.depth = 0
        self.kind = ""
        self.token = ""
        self.take()

    def take(self) -> str:
        """Returns the next token and moves past it."""
        taken = self.token
        match = next(self.tokens, None)
        if match:
            self.kind = match.lastgroup or ""
            self.token = match[self.kind]
        return taken

    def skip(self, mark: str) -> bool:
        """Moves past the next token if it is `mark`, and says whether it was."""
        if self.token != mark:
            return False
        self.take()
        return True

    def expect(self, mark: str) -> None:
        if not self.skip(mark):
            raise NotData(f"expected {mark or 'the end'}")

    def more(self, close: str) -> bool:
        """Moves past what follows an item, and says whether another item comes before `close`."""
        if self.skip(","):
            return not self.skip(close)
        self.expect(close)
        return False

    def value(self) -> Any:
        kind = self.kind
        if kind == "string":
            text: Any = _string(self.take())
            while self.kind == "string":  # Adjacent literals are one string.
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
        """`first`, which has been read already, and the items after it up to `close`."""
        values = [first]
        while self.more(close):
            values.append(self.inner())
        return values

    def group(self, close: str) -> Any:
        """A lone value up to `close`, or a tuple if there is a comma."""
        first = self.inner()
        if self.skip(close):
            return first
        return tuple(self.items(first, close))

    def braces(self) -> set[Any] | dict[Any, Any]:
        """The set or dict after an opening brace. It has at least one item."""
        first = self.inner()
        if not self.skip(":"):
            members = self.items(first, "}")
            _check_collisions(members)
            return set(members)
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
        """The constant or the call that starts with `name`, which has been taken already."""
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name == "inf":
            return INF
        self.expect("(")
        if name in self.classes:
            self.arguments(")")
            return object()  # Only a job can build the instance.
        if name == "defaultdict":
            return self.defaultdict()
        positional, keywords = self.arguments(")")
        return _construct(name, positional, keywords)

    def defaultdict(self) -> Any:
        """The defaultdict after `defaultdict(`.

        Its factory is the only place where a name, or the `<class 'int'>` that Python prints, stands without
        a call.
        """
        factory = self.take()
        if factory != "None" and factory not in FACTORIES:
            raise NotData("a defaultdict's factory must be a built-in type or None")
        self.expect(",")
        match self.items(self.inner(), ")"):
            case [mapping] if type(mapping) is dict:
                return defaultdict(FACTORIES.get(factory), mapping)
        raise NotData("this defaultdict is not in printed form")

    def arguments(self, close: str) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments up to `close`."""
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
    """The value of a constructor's call in printed form.

    It builds only what is already spelled out: no counting, reducing, dropping or converting.
    """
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
            if len(queue) == sum(map(len, positional)):  # Or `maxlen` has dropped some.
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
            decimal = Decimal(*positional)
            if abs(decimal.adjusted()) <= MAX_EXPONENT:
                return decimal
    raise NotData(f"{name[:_QUOTED_NAME_CHARS]}(...) is not data in printed form")


def _mapping(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    _check_collisions([key for key, _ in pairs])
    return dict(pairs)


def _check_collisions(keys: list[Any]) -> None:
    if len(keys) <= MAX_COLLISIONS:
        return
    keys_per_hash = Counter(map(hash, keys))
    if max(keys_per_hash.values()) > MAX_COLLISIONS:
        raise TooLarge("too many keys share a hash")


def _number(token: str) -> Any:
    if not token.isascii() or not token.removeprefix(".")[:1].isdigit():
        raise NotData("expected a number")
    if token.isdigit() or token[:2].lower() in ("0x", "0o", "0b") or token.replace("_", "").isdigit():
        if len(token) <= MAX_INT_BITS:  # A longer one is not even converted.
            integer = int(token, 0)
            if integer.bit_length() <= MAX_INT_BITS:
                return integer
        raise TooLarge(f"an integer of over {MAX_INT_BITS} bits")
    return complex(token) if token[-1] in "jJ" else float(token)


def _string(token: str) -> Any:
    """The str or bytes that one literal spells."""
    # With no prefix, triple quote or escape, it is just what lies between the quotes.
    if token[0] in "'\"" and token[1] != token[0] and "\\" not in token:
        return token[1:-1]
    with warnings.catch_warnings(action="ignore"):  # An unknown escape such as \d is legal, with a warning.
        return ast.literal_eval(token)
