"""Runs one LiveCodeBench test, whose input is on standard input. Gives as JSON what a method returned."""

import atexit
import contextlib
import gc
import json
import os
import stat
import sys
from typing import Any

from engine.evaluation.harnesses.surroundings import imitate_plain_python, new_module

MAX_INT_DIGITS = 50_000
STDIN = 0
STDOUT = 1


def f(arguments: str) -> str:
    prelude, program, method = json.loads(arguments)
    sys.set_int_max_str_digits(MAX_INT_DIGITS)
    imitate_plain_python()
    connect_streams()
    test_input = sys.stdin.read() if method else ""

    scope = new_module("solution" if method else "__main__")
    exec(prelude, scope)
    scope["open"] = open_stream
    scope["exit"] = sys.exit
    scope["quit"] = sys.exit
    with contextlib.suppress(SystemExit):
        exec(program, scope)

    if not method:
        shut_down(scope)
        return ""
    function = getattr(scope["Solution"](), method) if "Solution" in scope else scope[method]
    method_arguments = [json.loads(line) for line in test_input.strip().split("\n")]
    return json.dumps(function(*method_arguments))


def connect_streams() -> None:
    system: Any = sys
    system.stdin = system.__stdin__ = open_stream("stdin")
    system.stdout = system.__stdout__ = open_stream("stdout", "w")
    input_bytes = os.lseek(STDIN, 0, os.SEEK_END)
    os.lseek(STDIN, 0, os.SEEK_SET)
    operations: Any = os
    # Programs ask this for the size of their input, and some walls forbid the real one.
    operations.fstat = lambda _: os.stat_result((stat.S_IFREG, 0, 0, 1, 0, 0, input_bytes, 0, 0, 0))
    operations._exit = sys.exit


def open_stream(file: object, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
    """The program's `open`. Whatever file it names, it gets standard input or output."""
    standard = STDIN if "r" in mode else STDOUT
    descriptor = file if isinstance(file, int) else standard
    keywords["closefd"] = False
    return os.fdopen(descriptor, mode, *arguments, **keywords)


def shut_down(scope: dict[str, Any]) -> None:
    """Writes out what is still in buffers, as Python does when a program ends."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__):
        with contextlib.suppress(ValueError, AttributeError):  # It may be closed, or be the program's own.
            stream.flush()  # type: ignore[union-attr]
    scope.clear()
    gc.collect()
