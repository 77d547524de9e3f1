"""Reads data from untrusted text, in time about linear in its length.

Python's own parser is kept out of this process: on hostile text it warns, recurses and backtracks, and
the tree that it returns would still have to be checked node by node.
"""

import ast
import re
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

from sandbox.constructors import construct, distinct_set, mapping
from sandbox.guest.printer import FACTORIES, INF, LIBRARY_TYPES, MAX_DEPTH, MAX_INT_BITS, NotData, TooLarge

MAX_BRACKETS = 2 * MAX_DEPTH + 4  # `deque([` opens two for one level.

_TOKEN = re.compile(
    r"""(?: [ \t\f\n] | \\\n | \#[^\n]* )*+
    (?: (?P<string> (?i:rb|br|[rbu])?
            (?: '{3} (?:[^\\]|\\.)*? '{3} | "{3} (?:[^\\]|\\.)*? "{3}
              | '(?!'') (?:[^\\'\n]|\\.)*+ ' | "(?!"") (?:[^\\"\n]|\\.)*+ " ) )
      | (?P<number> 0[xX]\w+ | \.?[0-9] (?:[eE][-+]|[\w.])*+ )
      | (?P<name> \w+ )
      | <class[ ]'(?:collections\.)?(?P<class> [\w.<>]++ )'>
      | (?P<function> <function[ ] (?:[\w.]|<\w++>)++ (?:[ ]at[ ][\w.]++)? > )
      | (?P<mark> . | \Z ) )""",
    re.VERBOSE | re.DOTALL,
)
# A top-level class: a class statement, or a name bound to what a maker of classes returns.
_CLASS = re.compile(
    r"^class[ \t]+(\w+)|^(\w+) *= *(?:\w+\.)?(?:namedtuple|NamedTuple|make_dataclass|\w*Enum|\w*Flag)\(",
    re.MULTILINE,
)
_CONSTANTS = {"None": None, "True": True, "False": False}
_INFINITIES = {"inf": INF, "infj": complex(0, INF)}
# The names that may follow their module's.
_MODULE_OF = {**LIBRARY_TYPES, "inf": "math"}
_END = ""  # The token at the end of the text.


class Arguments(NamedTuple):
    """An argument list that is data. A placeholder stands for each instance of the program's own classes."""

    positional: list[Any]
    keywords: dict[str, Any]
    classes: tuple[str, ...]  # those of the program that it names
    source: str  # as Python can evaluate it


def read(text: str) -> object:
    """The value that `text` spells with literals and constructors, or NotData."""
    try:
        return _Reader(text, classes=set()).group(_END)
    except NotData:
        raise
    except (ValueError, TypeError, ArithmeticError, SyntaxError) as error:  # Such as an unhashable key.
        raise NotData(str(error)) from None


def read_arguments(program: str | None, arguments: str) -> Arguments | None:
    """An argument list of data, which may build the program's top-level classes. None if it is not one.

    The classes are found by their look, and the job makes sure that each really is one. With no program,
    any name that is called is taken for a class.
    """
    classes = None
    if program is not None:
        classes = {declared or assigned for declared, assigned in _CLASS.findall(program)}
    try:
        reader = _Reader(arguments, classes)
        positional, keywords = reader.arguments(_END)
    except ValueError, TypeError, ArithmeticError, SyntaxError:
        return None
    return Arguments(positional, keywords, tuple(reader.used_classes), " ".join(reader.source))


def is_data(program: str | None, arguments: str) -> bool:
    """Whether `read_arguments` can read an argument list."""
    return read_arguments(program, arguments) is not None


def unix_lines(text: str) -> str:
    """`text` with Unix line ends, so that this reader and Python agree on where a comment ends."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _Reader:
    """A parser of data, by recursive descent.

    `token` is the text of the next token, and `kind` is its group in `_TOKEN`. `classes` names the program's
    own classes, which the text may call. `source` holds the tokens so far, in which what Python prints but
    cannot read, such as `<class 'int'>`, is respelled.
    """

    def __init__(self, text: str, classes: set[str] | None) -> None:
        self.tokens = _TOKEN.finditer(unix_lines(text))
        self.classes = classes
        self.used_classes: set[str] = set()
        self.source: list[str] = []
        self.depth = 0
        self.kind = ""
        self.token = ""
        self.take()

    def take(self) -> str:
        """Returns the next token and moves past it."""
        taken = self.token
        self.source.append(taken)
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
            case "<":
                return self.printed_member()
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
            return distinct_set(self.items(first, "}"))
        pairs = [(first, self.inner())]
        while self.more("}"):
            key = self.inner()
            self.expect(":")
            pairs.append((key, self.inner()))
        return mapping(pairs)

    def number(self) -> Any:
        """A signed number."""
        sign = self.take() if self.kind == "mark" else "+"
        if self.token in _INFINITIES:
            value = _INFINITIES[self.take()]
        elif self.token in ("float", "math"):
            value = self.inner()
        else:
            value = _number(self.take())
        return self.with_imaginary(-value if sign == "-" else +value)

    def with_imaginary(self, real: Any) -> Any:
        """`real`, with any imaginary part that follows. It is the one sum that is a literal."""
        if self.token not in ("-", "+"):
            return real
        sign = self.take()
        imaginary = _INFINITIES[self.take()] if self.token in _INFINITIES else _number(self.take())
        if type(real) is complex or type(imaginary) is not complex:
            raise NotData("arithmetic is not data")
        return real - imaginary if sign == "-" else real + imaginary

    def named(self, name: str) -> Any:
        """The constant or the call that starts with `name`, which has been taken already."""
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _INFINITIES:
            return self.with_imaginary(_INFINITIES[name])
        if name in _MODULE_OF.values() and self.skip("."):
            return self.named(self.without_module(name))
        if self.is_class(name) and name != "defaultdict":
            return self.instance(name)
        self.expect("(")
        if name == "defaultdict":
            return self.defaultdict()
        positional, keywords = self.arguments(")")
        return construct(name, positional, keywords)

    def without_module(self, module: str) -> str:
        """The name after `module` and a dot, which are dropped from the source."""
        name = self.take()
        if _MODULE_OF.get(name) != module:
            raise NotData(f"this name of {module} is not data")
        self.source[-3:] = [name]
        return name

    def is_class(self, name: str) -> bool:
        return self.classes is None or name in self.classes

    def instance(self, name: str) -> object:
        """Moves past a call of the class `name`, or a member of it. Only a job can build either."""
        self.used_classes.add(name)
        if self.token == ".":
            self.member()
        elif self.skip("["):
            self.inner()
            self.expect("]")
        else:
            self.expect("(")
            self.arguments(")")
        return object()

    def member(self) -> None:
        """Moves past `.NAME`, which becomes `['NAME']`: that finds an enum's member, and no attribute."""
        self.expect(".")
        self.source[-2:] = [f"[{self.take()!r}]"]

    def printed_member(self) -> object:
        """The member of an enum as Python prints it, `<Colour.RED: 1>`, after its opening bracket."""
        self.source.pop()
        name = self.take()
        if not self.is_class(name):
            raise NotData("expected a value")
        self.used_classes.add(name)
        self.member()
        end = len(self.source)
        self.expect(":")
        self.inner()
        self.expect(">")
        del self.source[end:]
        return object()

    def defaultdict(self) -> Any:
        """The defaultdict after `defaultdict(`."""
        if self.skip(")"):
            return defaultdict()
        factory = self.factory()
        if not self.more(")"):
            return defaultdict(factory)
        match self.items(self.inner(), ")"):
            case [items] if type(items) is dict:
                return defaultdict(factory, items)
        raise NotData("a defaultdict is made from a dict")

    def factory(self) -> type | None:
        """A defaultdict's factory: a name, a lambda that gives data, or either as Python prints it.

        It has no bearing on equality, so one that is not known stands for None.
        """
        if self.kind not in ("name", "class", "function"):
            raise NotData("expected a defaultdict's factory")
        name = self.take()
        if name == "lambda":
            self.expect(":")
            self.inner()
            return None
        if self.skip("."):
            name = self.without_module(name)
        if name not in FACTORIES and name not in LIBRARY_TYPES:
            self.source[-1] = "None"
        return FACTORIES.get(name)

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
