"""Runs async work for a caller that blocks, on an event loop in a thread of its own.

Only the main thread gets signals, so the loop takes none from the caller, who may have a loop already.
"""

import contextvars
import math
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import TypeVar

import trio

from engine.errors import AzrError, Interrupted, first
from engine.support.concurrency import background

T = TypeVar("T")
POLL_SECONDS = 0.05
_LEAST_PATIENCE = 10
_SECONDS_AFTER_SECOND_CTRL_C = 5


def cause_of(interruption: BaseException) -> str:
    """What a message calls the thing that interrupted the caller."""
    if isinstance(interruption, KeyboardInterrupt):
        return str(interruption) or "SIGINT"
    return type(interruption).__name__


def _give_up(interruption: BaseException) -> None:
    raise Interrupted(f"Stopped by {cause_of(interruption)} before finishing.")


def run_in_thread(
    work: Callable[[], Awaitable[T]],
    on_interrupt: Callable[[BaseException], None] = _give_up,
    patience: float = math.inf,
) -> T:
    """Returns what `work` returns, or raises the exception that ended it.

    Ctrl-C, or any signal handler, may raise in the caller while it waits. Then `on_interrupt` is called on
    the loop, where it may raise `Interrupted` to end the work at once. When the work has ended, and no child
    is left, the caller's exception goes on.

    A plug-in may block the loop. So the caller gives up on one that stands still for `patience` seconds, or
    that goes on for long after a second Ctrl-C.
    """
    interruptions: SimpleQueue[BaseException] = SimpleQueue()
    outcome: Future[T] = Future()
    heartbeat = threading.Event()

    async def relay_interruptions() -> None:
        while True:
            await trio.sleep(POLL_SECONDS)
            heartbeat.set()
            while not interruptions.empty():
                on_interrupt(interruptions.get())

    async def host() -> T:
        async with background(relay_interruptions):
            result = await work()
        return result

    def run() -> None:
        try:
            outcome.set_result(trio.run(host))
        except BaseException as failure:
            error = first(failure)
            if isinstance(error, SystemExit):  # from a plug-in, and the caller must not take it for success
                error = RuntimeError(f"it called exit({error.code!r})").with_traceback(error.__traceback__)
            outcome.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name="azr", daemon=True)
    thread.start()
    interruption = None
    # Waits are counted, and not timed, so that a process that was suspended is not taken for a stuck one.
    silent_seconds = 0
    seconds_left = math.inf
    while not outcome.done():
        if seconds_left <= 0 and interruption:
            raise interruption
        if silent_seconds >= max(patience, _LEAST_PATIENCE):
            raise AzrError(f"{_place_of(thread)} has blocked the engine for {silent_seconds} s.")
        try:
            heartbeat.clear()
            wait([outcome], timeout=1)
            silent_seconds = 0 if heartbeat.is_set() else silent_seconds + 1
            seconds_left -= 1
        except BaseException as raised:
            if interruption and cause_of(raised) == "SIGINT":
                seconds_left = min(seconds_left, _SECONDS_AFTER_SECOND_CTRL_C)
            interruption = interruption or raised
            interruptions.put(raised)
    failure = outcome.exception()
    if interruption and (failure is None or isinstance(failure, Interrupted)):
        raise interruption from failure
    return outcome.result()


def _place_of(thread: threading.Thread) -> str:
    frame = sys._current_frames()[thread.ident or 0]
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}, in {frame.f_code.co_name},"
