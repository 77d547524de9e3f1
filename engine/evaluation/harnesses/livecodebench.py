"""Runs one LiveCodeBench test, and gives what the program printed or, as JSON, what its method returned."""

import contextlib
import io
import json
import sys
import threading
from typing import Any


def f(arguments: str) -> str:
    prelude, program, method, given = json.loads(arguments)
    sys.set_int_max_str_digits(50_000)
    output = io.BytesIO()
    sys.stdin = io.TextIOWrapper(io.BytesIO(given.encode()))
    sys.stdout = stdout = io.TextIOWrapper(output, write_through=True)
    # Contest programs start a thread for the sake of its larger stack. Here it runs in place.
    thread: Any = threading.Thread
    thread.start = lambda self: self.run()
    thread.join = lambda *_: None
    scope: dict[str, Any] = {"__name__": "solution" if method else "__main__"}
    exec(prelude, scope)
    scope["open"] = lambda _, mode="r", *__, **___: sys.stdin.buffer if "b" in mode else sys.stdin
    scope["exit"] = scope["quit"] = sys.exit
    with contextlib.suppress(SystemExit):
        exec(program, scope)
    if not method:
        stdout.flush()
        return output.getvalue().decode(errors="replace")
    function = getattr(scope["Solution"](), method) if "Solution" in scope else scope[method]
    return json.dumps(function(*map(json.loads, given.strip().split("\n"))))
