"""Lets a program do what it could under plain Python, without what the walls forbid."""

import concurrent.futures
import contextlib
import resource
import sys
import threading
import types
from collections.abc import Callable
from typing import Any


def imitate_plain_python() -> None:
    """Runs threads in place, and ignores changes of limits. Programs use both to get a large stack.

    The stack here is limited only by the job's memory.
    """
    thread: Any = threading.Thread
    thread.start = run_in_place
    thread.join = lambda *_, **__: None
    executor: Any = concurrent.futures.ThreadPoolExecutor
    executor.submit = submit_in_place
    limits: Any = resource
    limits.getrlimit = lambda _: (resource.RLIM_INFINITY, resource.RLIM_INFINITY)
    limits.setrlimit = lambda *_: None


def new_module(name: str) -> dict[str, Any]:
    """The scope of a new module, which can be looked up by its name, as dataclasses does."""
    sys.modules[name] = types.ModuleType(name)
    return vars(sys.modules[name])


def run_in_place(thread: threading.Thread) -> None:
    with contextlib.suppress(SystemExit):  # It ends only the thread.
        thread.run()


def submit_in_place(
    _: object, function: Callable[..., object], /, *arguments: object, **keywords: object
) -> Any:
    future: concurrent.futures.Future[object] = concurrent.futures.Future()
    try:
        future.set_result(function(*arguments, **keywords))
    except BaseException as error:
        future.set_exception(error)
    return future
