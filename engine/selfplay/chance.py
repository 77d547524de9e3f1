"""How many interpreters must agree on a result before it counts as deterministic.

Each has its own hash seed and addresses. Those reach a result through the order of a set, through `hash`
and through `id`. Clocks and random numbers are the sandbox's to refuse.
"""

import ast
from functools import lru_cache

from engine.selfplay.programs import UNREADABLE, parse

RUNS = 2
# A coin toss survives this many once in eight million tries, and one of five to one once in seventy.
RUNS_WITH_CHANCE = 24

# What makes a set or shows a hash, and what can get at either without naming it.
_SUSPECTS = {
    *("set", "frozenset", "hash", "id", "Set", "MutableSet", "KeysView", "ItemsView", "bjunk", "bpopular"),
    *("eval", "exec", "getattr", "attrgetter", "methodcaller", "vars", "globals", "locals"),
}
_HARMLESS_DUNDERS = {"__init__", "__name__"}
# A dict's views make sets under `&`, `|`, `-` and `^`. These functions only go through one.
_VIEWS = {"keys", "items"}
_CONSUMERS = {"sorted", "list", "tuple", "dict", "len", "max", "min", "sum", "enumerate", "zip", "reversed"}


def runs_needed(program: str, arguments: str) -> int:
    return RUNS_WITH_CHANCE if _may_vary(program) or _may_vary(f"f({arguments}\n)") else RUNS


@lru_cache(maxsize=256)  # An induction task's program comes with each of its inputs.
def _may_vary(source: str) -> bool:
    """False only if the source can neither make a set nor see a hash."""
    try:
        tree = parse(source)
    except UNREADABLE:
        return True
    consumed: set[ast.AST] = set()
    for node in ast.walk(tree):  # A parent comes before its children.
        match node:
            case ast.Set() | ast.SetComp():
                return True
            case ast.For(iter=ast.Call(func=method)) | ast.comprehension(iter=ast.Call(func=method)):
                consumed.add(method)
            case ast.Call(func=ast.Name(id=name), args=arguments) if name in _CONSUMERS:
                consumed.update(argument.func for argument in arguments if isinstance(argument, ast.Call))
            case ast.Attribute(attr=name) if name in _VIEWS and node not in consumed:
                return True
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name) if _is_suspect(name):
                return True
    return False


def _is_suspect(name: str) -> bool:
    return name in _SUSPECTS or (name.startswith("__") and name not in _HARMLESS_DUNDERS)
