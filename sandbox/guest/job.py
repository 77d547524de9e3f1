"""One job, in a fork that is already walled in: load the program, call `f`, print what it returns."""

from __future__ import annotations

import _ast
import builtins
import marshal
import os
import sys

from . import protocol
from .gate import SafetyGate
from .printer import FACTORIES, INF, LIBRARY_TYPES, NotData, TooLarge, write

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any, NoReturn

MODULE = "program"  # The name of the module that the program runs as.
COLLECT = "__arguments__"  # An argument list is evaluated as a call of `_collect` under this name.
DETAIL_CHARS = 200  # The longest description of an exception.
EXIT_CODES: dict[type, int] = {
    MemoryError: protocol.MEMORY,
    TooLarge: protocol.TOO_LARGE,
    NotData: protocol.NOT_DATA,
}
BUILTIN_DATA = {**FACTORIES, "inf": INF, "complex": complex, "frozenset": frozenset, "range": range}


class Runner:
    """Runs a job in a fork, and exits with the code for how it ended.

    It is made once in the worker, so that a fork has as little as possible to set up.
    """

    def __init__(self, extra_modules: Iterable[str], output_chars: int) -> None:
        self.gate = SafetyGate(extra_modules, lambda what: self.finish(protocol.FORBIDDEN, what))
        self.output_chars = output_chars
        self.module = type(sys)(MODULE)
        sys.modules[MODULE] = self.module  # dataclasses looks a class's module up.
        self.job_file = -1

    def run(self, job_file: int, length: int) -> NoReturn:
        """Runs the job in the first `length` bytes of `job_file`."""
        self.job_file = job_file
        program, arguments, input_is_data, gated = marshal.loads(os.pread(job_file, length, 0))
        scope = vars(self.module)
        scope["__builtins__"] = self.gate.builtins if gated else vars(builtins)
        failure = protocol.SYNTAX  # What an exception means at this stage.
        try:
            code = compile(program, "<program>", "exec", dont_inherit=True)
            if gated and "import" in program:
                self.gate.inspect(code)

            failure = protocol.ERROR
            exec(code, scope)
            function = scope.get("f")
            if not callable(function):
                self.finish(protocol.NO_FUNCTION, "the program defines no function f")

            failure = protocol.INPUT
            evaluate = _evaluate_data if input_is_data else _evaluate_code
            positional, keywords = evaluate(f"{COLLECT}({arguments}\n)", scope)

            failure = protocol.ERROR
            printed = write(function(*positional, **keywords), self.output_chars)
            self.finish(protocol.OK, printed)
        except BaseException as error:
            if failure == protocol.ERROR:
                failure = EXIT_CODES.get(type(error), failure)
            self.finish(failure, _describe(error))

    def finish(self, code: int, text: str) -> NoReturn:
        """Appends `text` to the job file and exits with `code`."""
        try:
            os.write(self.job_file, text.encode(errors="replace"))
        finally:
            os._exit(code)


def _describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"[:DETAIL_CHARS]
    except BaseException:  # Its __str__ is the program's, and memory may have run out.
        return ""


def _collect(*positional: object, **keywords: object) -> object:
    return positional, keywords


def _evaluate_code(call: str, scope: dict[str, Any]) -> Any:
    """Evaluates any argument list, in the program's scope. Text such as `0) or (1` is not one."""
    tree: Any = compile(call, "<input>", "eval", _ast.PyCF_ONLY_AST)
    if type(tree.body) is not _ast.Call or type(tree.body.func) is not _ast.Name:
        raise SyntaxError("not one argument list")
    return eval(compile(tree, "<input>", "eval", dont_inherit=True), scope, {COLLECT: _collect})


def _evaluate_data(call: str, scope: dict[str, Any]) -> Any:
    """Evaluates an argument list that the host read as data. Of the program, it reaches only the classes."""
    code = compile(call, "<input>", "eval", dont_inherit=True)
    names: dict[str, Any] = {COLLECT: _collect, "__builtins__": {}}
    for name in code.co_names[1:]:  # The first is COLLECT.
        defined = scope.get(name)
        if isinstance(defined, type) and defined.__module__ == MODULE:
            names[name] = defined
        elif name in LIBRARY_TYPES:
            names[name] = getattr(__import__(LIBRARY_TYPES[name]), name)
        elif name in BUILTIN_DATA:
            names[name] = BUILTIN_DATA[name]
    return eval(code, names)
