"""Runs async work for a caller that blocks, on an event loop in a thread of its own.

Only the main thread gets signals, so the loop takes none from the caller, who may have a loop already.
"""

import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

import trio

from engine.errors import Interrupted, first
from engine.support.concurrency import background

T = TypeVar("T")
POLL_SECONDS = 0.05


def cause_of(interruption: BaseException) -> str:
    """What a message calls the thing that interrupted the caller."""
    if isinstance(interruption, KeyboardInterrupt):
        return str(interruption) or "SIGINT"
    return type(interruption).__name__


def _give_up(interruption: BaseException) -> None:
    raise Interrupted(f"Stopped by {cause_of(interruption)} before finishing.")


def run_in_thread(
    work: Callable[[], Awaitable[T]], on_interrupt: Callable[[BaseException], None] = _give_up
) -> T:
    """Returns what `work` returns, or raises the exception that ended it.

    Ctrl-C, or any signal handler, may raise in the caller while it waits. Then `on_interrupt` is called on
    the loop, where it may raise `Interrupted` to end the work at once. When the work has ended, and no child
    is left, the caller's exception goes on.
    """
    interruptions: SimpleQueue[BaseException] = SimpleQueue()
    outcome: Future[T] = Future()

    async def relay_interruptions() -> None:
        while True:
            await trio.sleep(POLL_SECONDS)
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

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="azr", daemon=True).start()
    interruption = None
    while not outcome.done():
        try:
            outcome.exception()
        except BaseException as raised:
            interruption = interruption or raised
            interruptions.put(raised)
    failure = outcome.exception()
    if interruption and (failure is None or isinstance(failure, Interrupted)):
        raise interruption from failure
    return outcome.result()
