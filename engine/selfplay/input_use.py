"""Finds tasks that teach nothing: those whose output ignores their input, and those that return it."""

import ast
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import chain, islice
from typing import NamedTuple

from engine.selfplay.judge import Judge
from engine.selfplay.programs import UNREADABLE, parse, parse_call
from engine.selfplay.reasons import Reason, Rejected
from engine.selfplay.task import Kind, Task


class _Change(NamedTuple):
    """One way to change a number, a text, and the items of a collection."""

    number: Callable[[float], float]
    text: Callable[[str], str]
    items: Callable[[list[ast.expr]], list[ast.expr]]


# The gentlest comes first, and nearly always settles the matter.
_CHANGES = (
    _Change(lambda number: number + 1, lambda text: f"z{text}q", lambda items: items or [ast.Constant(1)]),
    _Change(lambda number: number - 1, lambda text: text[1:], lambda items: items[1:]),
    _Change(lambda number: 1, lambda text: "7", lambda items: items[:1]),
    _Change(lambda number: 0, lambda text: "", lambda items: []),
    _Change(lambda number: -number - 2, lambda text: text[::-1].swapcase(), lambda items: items[::-1]),
    _Change(lambda number: 10 * number + 7, lambda text: f"{text} 7 {text}", lambda items: items + items),
)
# For an argument that holds no constant to change, such as a variable.
_STAND_INS = ("3", "'zq'", "[3, 1]")
_MOST_CONSTANTS = 4
# A program that runs out of these on another input does look at it.
_LIMITS = (Reason.TIMEOUT, Reason.MEMORY, Reason.TOO_LARGE)


def returns_input(judge: Judge, kind: Kind, task: Task) -> bool:
    """Whether each of a valid task's outputs is its input."""
    return kind.has_plain_outputs and all(map(judge.matches, task.inputs, task.outputs, strict=True))


async def ignores_input(judge: Judge, kind: Kind, task: Task) -> bool:
    """Whether a valid task's program gives the same output on every other input that is tried, and works.

    A task with many inputs is judged on those. A program that is constant nearly everywhere may be misjudged.
    """
    if not kind.has_plain_outputs:
        return False
    if kind.many_inputs:
        return len(set(task.outputs)) == 1
    [arguments] = task.inputs
    if not arguments.strip():
        return True
    any_worked = False
    for other in _other_inputs(task.program, arguments):
        try:
            result = await judge.run_once(task.program, other)
            if result.text != task.outputs[0]:
                return False
            any_worked = True
        except Rejected as rejection:
            if rejection.reason in _LIMITS:
                return False
    return any_worked


def _other_inputs(program: str, arguments: str) -> Iterator[str]:
    """Argument lists like this one: with every argument changed, with the first, and with the last."""
    try:
        call = parse_call(arguments)
        given: list[ast.AST] = [*call.args, *call.keywords]
        old = [ast.unparse(argument) for argument in given]
        seen = [old]
        for change in chain(_CHANGES, islice(_toward_constants(program), _MOST_CONSTANTS)):
            new = [ast.unparse(_Changer(change).visit(deepcopy(argument))) for argument in given]
            for candidate in (new, new[:1] + old[1:], old[:-1] + new[-1:]):
                if candidate not in seen:
                    seen.append(candidate)
                    yield ", ".join(candidate)
    except UNREADABLE:
        return
    unchanged = [len(set(versions)) == 1 for versions in zip(*seen, strict=True)]
    if any(unchanged):
        for value in _STAND_INS:
            yield ", ".join(value if same else text for text, same in zip(old, unchanged, strict=True))


def _toward_constants(program: str) -> Iterator[_Change]:
    """For each constant of the program, a change that puts it into the input. It may be looked for there."""
    for node in ast.walk(parse(program)):
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float | str):
            yield _toward(node.value)


def _toward(value: float | str) -> _Change:
    return _Change(
        lambda number: number if isinstance(value, str) else value,
        lambda text: str(value),
        lambda items: [ast.Constant(value), *items],
    )


class _Changer(ast.NodeTransformer):
    """Changes every constant and collection in an argument."""

    def __init__(self, change: _Change) -> None:
        self._change = change

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        match node.value:
            case bool() | None:
                return ast.Constant(not node.value)
            case int() | float() as number:
                return ast.Constant(self._change.number(number))
            case str() as text:
                return ast.Constant(self._change.text(text))
            case bytes() as data:
                return ast.Constant(self._change.text(data.decode("latin-1")).encode())
        return node

    def visit_List(self, node: ast.List | ast.Tuple | ast.Set) -> ast.AST:
        self.generic_visit(node)
        node.elts = self._change.items(node.elts)
        return node

    def visit_Tuple(self, node: ast.Tuple) -> ast.AST:
        return self.visit_List(node)

    def visit_Set(self, node: ast.Set) -> ast.AST:
        return self.visit_List(node)

    def visit_Dict(self, node: ast.Dict) -> ast.Dict:
        values = {key: self.visit(value) for key, value in zip(node.keys, node.values, strict=True)}
        keys = self._change.items([key for key in node.keys if key])
        return ast.Dict([*keys], [values.get(key, key) for key in keys])
