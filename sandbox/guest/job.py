"""One job, in a fork that is already walled in: load the program, call `f`, print what it returns."""

from __future__ import annotations

import _ast
import builtins
import marshal
import os
import sys

from . import protocol
from .gate import Gate
from .printer import FACTORIES, INF, LIBRARY_TYPES, NotData, TooLarge, write

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any, NoReturn

MODULE = "program"
COLLECT = "__arguments__"
DETAIL_CHARS = 200
CAUSES: dict[type, int] = {
    MemoryError: protocol.MEMORY,
    TooLarge: protocol.TOO_LARGE,
    NotData: protocol.NOT_DATA,
}
BUILTIN_DATA = {**FACTORIES, "inf": INF, "complex": complex, "frozenset": frozenset, "range": range}


class Runner:
    """Made once in the worker, so that a fork has as little as possible to set up."""

    def __init__(self, extra_modules: Iterable[str], output_chars: int) -> None:
        self.gate = Gate(extra_modules, lambda what: self.finish(protocol.FORBIDDEN, what))
        self.output_chars = output_chars
        self.module = sys.modules[MODULE] = type(sys)(MODULE)  # dataclasses looks a class's module up.
        self.slate = -1

    def run(self, slate: int, length: int) -> NoReturn:
        self.slate = slate
        program, arguments, data, gated = marshal.loads(os.pread(slate, length, 0))
        scope = vars(self.module)
        scope["__builtins__"] = self.gate.builtins if gated else vars(builtins)
        failure = protocol.SYNTAX
        try:
            code = compile(program, "<program>", "exec", dont_inherit=True)
            if gated and "import" in program:
                self.gate.inspect(code)
            failure = protocol.ERROR
            exec(code, scope)
            if not callable(function := scope.get("f")):
                self.finish(protocol.NO_FUNCTION, "the program defines no function f")
            failure = protocol.INPUT
            positional, keywords = (_build if data else _evaluate)(f"{COLLECT}({arguments}\n)", scope)
            failure = protocol.ERROR
            self.finish(protocol.OK, write(function(*positional, **keywords), self.output_chars))
        except BaseException as error:
            if failure == protocol.ERROR:
                failure = CAUSES.get(type(error), failure)
            self.finish(failure, _describe(error))

    def finish(self, code: int, text: str) -> NoReturn:
        try:
            os.write(self.slate, text.encode(errors="replace"))
        finally:
            os._exit(code)


def _describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"[:DETAIL_CHARS]
    except BaseException:  # Its __str__ is the program's, and memory may have run out.
        return ""


def _collect(*positional: object, **keywords: object) -> object:
    return positional, keywords


def _evaluate(call: str, scope: dict[str, Any]) -> Any:
    """Any argument list, in the program's scope. Text such as `0) or (1` is not one."""
    tree: Any = compile(call, "<input>", "eval", _ast.PyCF_ONLY_AST)
    if type(tree.body) is not _ast.Call or type(tree.body.func) is not _ast.Name:
        raise SyntaxError("not one argument list")
    return eval(compile(tree, "<input>", "eval", dont_inherit=True), scope, {COLLECT: _collect})


def _build(call: str, scope: dict[str, Any]) -> Any:
    """An argument list that the host has read as data. Of the program, it can reach only the classes."""
    code = compile(call, "<input>", "eval", dont_inherit=True)
    names: dict[str, Any] = {COLLECT: _collect, "__builtins__": {}}
    for name in code.co_names[1:]:
        own = scope.get(name)
        if isinstance(own, type) and own.__module__ == MODULE:
            names[name] = own
        elif name in LIBRARY_TYPES:
            names[name] = getattr(__import__(LIBRARY_TYPES[name]), name)
        elif name in BUILTIN_DATA:
            names[name] = BUILTIN_DATA[name]
    return eval(code, names)
