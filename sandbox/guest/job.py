"""One job, in a fork of the worker: seal it, load the program, call `f`, print what it returns."""

import _ast
import builtins
import marshal
import os
import sys
from os import _exit  # A program may replace the one in `os`.

from . import protocol
from .chance import ChanceGuard
from .gate import SafetyGate
from .printer import FACTORIES, INF, LIBRARY_TYPES, NotData, TooLarge, write
from .walls import Seal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any, NoReturn

MODULE = "program"  # The name of the module that the program runs as.
COLLECT = "__arguments__"  # An argument list is evaluated as a call of `_collect` under this name.
DETAIL_CHARS = 200  # The longest description of an exception.
EXIT_CODES: dict[type, int] = {
    MemoryError: protocol.MEMORY,
    TooLarge: protocol.TOO_LARGE,
    NotData: protocol.NOT_DATA,
}
BUILTIN_DATA = {**FACTORIES, "complex": complex, "frozenset": frozenset, "range": range}
BUILTIN_NUMBERS = {"inf": INF, "infj": complex(0, INF)}


class Runner:
    """Runs a job in a fork, and exits with the code for how it ended.

    It is made once in the worker, so that a fork has as little as possible to set up.
    """

    def __init__(self, plan: dict[str, Any], chance: ChanceGuard) -> None:
        self.gated = plan["gated"]
        self.gate = SafetyGate(plan["extra_modules"], self.refuse)
        self.chance = chance
        self.output_chars = plan["output_chars"]
        self.module = type(sys)(MODULE)
        sys.modules[MODULE] = self.module  # dataclasses looks a class's module up.
        self.job_file = -1

    def run(self, seal: Seal, job_file: int, length: int) -> NoReturn:
        """Runs the job in the first `length` bytes of `job_file`.

        Its `classes` are None unless its arguments are data. Its `modules` are those that it missed before.
        """
        self.job_file = job_file
        program, arguments, classes, modules = marshal.loads(os.pread(job_file, length, 0))
        seal.apply(modules)
        if seal.loads_modules:
            sys.meta_path.append(_ModuleRequester(modules, self.finish))
        self.chance.refuse = self.refuse
        scope = vars(self.module)
        scope["__builtins__"] = self.gate.builtins if self.gated else vars(builtins)
        failure = protocol.SYNTAX  # What an exception means at this stage.
        try:
            code = compile(program, "<program>", "exec", dont_inherit=True)
            if self.gated and "import" in program:
                self.gate.inspect(code)

            failure = protocol.ERROR
            exec(code, scope)
            function = scope.get("f")
            if not callable(function):
                self.finish(protocol.NO_FUNCTION, "the program defines no function f")

            failure = protocol.INPUT
            call = f"{COLLECT}({arguments}\n)"
            if classes is None:
                positional, keywords = _evaluate_code(call, scope)
            else:
                positional, keywords = _evaluate_data(call, scope, classes)

            failure = protocol.ERROR
            printed = write(function(*positional, **keywords), self.output_chars)
            self.finish(protocol.OK, printed)
        except BaseException as error:
            if failure == protocol.ERROR:
                failure = EXIT_CODES.get(type(error), failure)
            self.finish(failure, _describe(error))

    def refuse(self, what: str) -> NoReturn:
        self.finish(protocol.FORBIDDEN, what)

    def finish(self, code: int, text: str) -> NoReturn:
        """Appends `text` to the job file and exits with `code`."""
        try:
            os.write(self.job_file, text.encode(errors="replace"))
        finally:
            _exit(code)


class _ModuleRequester:
    """The last finder on the import path of a job that can open no file. It asks the host for the module."""

    def __init__(self, tried: Sequence[str], finish: Callable[[int, str], NoReturn]) -> None:
        self._tried = tried
        self._finish = finish

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name not in self._tried:
            self._finish(protocol.NEEDS_MODULE, name)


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


def _evaluate_data(call: str, scope: dict[str, Any], classes: Sequence[str]) -> Any:
    """Evaluates an argument list that the host read as data. Of the program, it reaches only `classes`."""
    names: dict[str, Any] = {COLLECT: _collect, "__builtins__": {}, **BUILTIN_DATA, **BUILTIN_NUMBERS}
    for name, module in LIBRARY_TYPES.items():
        if name in call:
            names[name] = getattr(__import__(module), name)
    for name in classes:
        if isinstance(scope.get(name), type):
            names[name] = scope[name]
    return eval(compile(call, "<input>", "eval", dont_inherit=True), names)
