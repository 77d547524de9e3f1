"""Runs one LiveCodeBench test, and gives what the program printed or, as JSON, what its method returned."""

import contextlib
import io
import json
import sys
import threading
from typing import Any

MAX_INT_DIGITS = 50_000


def f(arguments: str) -> str:
    prelude, program, method, test_input = json.loads(arguments)
    sys.set_int_max_str_digits(MAX_INT_DIGITS)
    output = io.BytesIO()
    sys.stdin = io.TextIOWrapper(io.BytesIO(test_input.encode()))
    stdout = io.TextIOWrapper(output, write_through=True)
    sys.stdout = stdout
    run_threads_in_place()

    scope: dict[str, Any] = {"__name__": "solution" if method else "__main__"}
    exec(prelude, scope)
    scope["open"] = open_stdin
    scope["exit"] = sys.exit
    scope["quit"] = sys.exit
    with contextlib.suppress(SystemExit):
        exec(program, scope)

    if not method:
        stdout.flush()
        return output.getvalue().decode(errors="replace")
    function = getattr(scope["Solution"](), method) if "Solution" in scope else scope[method]
    method_arguments = [json.loads(line) for line in test_input.strip().split("\n")]
    return json.dumps(function(*method_arguments))


def run_threads_in_place() -> None:
    """Makes starting a thread a plain call. Contest programs start one for the sake of its larger stack."""
    thread: Any = threading.Thread
    thread.start = lambda self: self.run()
    thread.join = lambda *_: None


def open_stdin(_file: object, mode: str = "r", *_args: object, **_keywords: object) -> Any:
    """The program's `open`. Whatever file it asks for, it gets standard input."""
    return sys.stdin.buffer if "b" in mode else sys.stdin
