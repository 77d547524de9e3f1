"""What is left of a program once its names and constants are ignored."""

import ast
import builtins
from collections.abc import Iterator
from functools import lru_cache

from engine.selfplay.programs import UNREADABLE, parse

_BUILTINS = frozenset(vars(builtins))
# Changing these changes nothing that a program computes.
_COSMETIC = (
    "annotation",
    "returns",
    "type_comment",
    "ctx",
    "name",
    "arg",
    "asname",
    "names",
    "str",
    "is_lazy",
)


@lru_cache(maxsize=1024)
def structure(program: str) -> str:
    """A text that is the same for programs that differ only in names, constants, comments and printing.

    Built-in functions, methods and attributes keep their names, since those say what a program does.
    """
    try:
        tree = parse(program)
        own_names = {name for node in ast.walk(tree) for name in _defined(node)}
        return " ".join(_words(tree, _BUILTINS - own_names))
    except UNREADABLE:
        return program


def _defined(node: ast.AST) -> list[str]:
    """The name that a node defines, if any. A variable may be called `sum` or `list`."""
    match node:
        case ast.arg(arg=name) | ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return [name]
    return []


def _words(node: object, kept_names: frozenset[str]) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _words(item, kept_names)
    elif not isinstance(node, ast.AST):
        yield str(node)
    elif _is_literal(node):
        yield "constant"
    elif isinstance(node, ast.Name):
        yield node.id if node.id in kept_names else "name"
    elif not _is_idle(node):
        yield f"{type(node).__name__}("
        for field, value in ast.iter_fields(node):
            if field not in _COSMETIC:
                yield from _words(value, kept_names)
        yield ")"


def _is_literal(node: ast.AST | None) -> bool:
    match node:
        case ast.UnaryOp(operand=operand):
            return _is_literal(operand)
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return all(map(_is_literal, items))
        case ast.Dict(keys=keys, values=values):
            return all(map(_is_literal, [*keys, *values]))
    return isinstance(node, ast.Constant)


def _is_idle(node: ast.AST) -> bool:
    """Whether it is a docstring, a `pass` or a call of `print`."""
    match node:
        case ast.Pass() | ast.Expr(value=ast.Constant() | ast.Call(func=ast.Name(id="print"))):
            return True
    return False
