"""Runs async work for a caller that blocks, on an event loop in a thread of its own.

Only the main thread gets signals, so the loop takes none from the caller, who may have a loop already.
"""

import contextvars
import math
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

import trio

from engine.errors import AzrError, Interrupted, first
from engine.support.concurrency import background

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


def run_in_thread[T](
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
    loop = _LoopThread(work, on_interrupt)
    interruption = None
    # Waits are counted, and not timed, so that a process that was suspended is not taken for a stuck one.
    silent_seconds = 0
    seconds_left = math.inf
    while not loop.outcome.done():
        if interruption and seconds_left <= 0:
            loop.is_abandoned = True
            raise interruption
        if silent_seconds >= max(patience, _LEAST_PATIENCE):
            loop.is_abandoned = True
            raise AzrError(f"{loop.place()} has blocked the engine for {silent_seconds} s.")
        try:
            silent_seconds = 0 if loop.beats_within(seconds=1) else silent_seconds + 1
            seconds_left -= 1
        except BaseException as raised:
            if interruption and cause_of(raised) == "SIGINT":
                seconds_left = min(seconds_left, _SECONDS_AFTER_SECOND_CTRL_C)
            interruption = interruption or raised
            loop.interruptions.put(raised)
    failure = loop.outcome.exception()
    if interruption and (failure is None or isinstance(failure, Interrupted)):
        raise interruption from failure
    return loop.outcome.result()


class _LoopThread[T]:
    """The thread that runs the work, and what passes between it and the caller."""

    def __init__(
        self, work: Callable[[], Awaitable[T]], on_interrupt: Callable[[BaseException], None]
    ) -> None:
        self.interruptions: SimpleQueue[BaseException] = SimpleQueue()
        self.outcome: Future[T] = Future()
        self.is_abandoned = False  # If it ever gets going again, the work is cancelled.
        self._work = work
        self._on_interrupt = on_interrupt
        self._beats = 0
        self._ended: SimpleQueue[None] = SimpleQueue()  # Unlike an Event's, its wait is safe to interrupt.
        run = contextvars.copy_context().run
        self._thread = threading.Thread(target=run, args=(self._run,), name="azr", daemon=True)
        self._thread.start()

    def beats_within(self, seconds: float) -> bool:
        """Waits so long, or until the work ends, and says whether the loop has run meanwhile."""
        before = self._beats
        with suppress(Empty):
            self._ended.get(timeout=seconds)
        return self._beats > before

    def place(self) -> str:
        """The line that it is running."""
        frame = sys._current_frames()[self._thread.ident or 0]
        return f"{frame.f_code.co_filename}, line {frame.f_lineno}, in {frame.f_code.co_name},"

    def _run(self) -> None:
        try:
            self.outcome.set_result(trio.run(self._host))
        except BaseException as failure:
            error = first(failure)
            if isinstance(error, SystemExit):  # from a plug-in, and the caller must not take it for success
                error = RuntimeError(f"it called exit({error.code!r})").with_traceback(error.__traceback__)
            self.outcome.set_exception(error)
        self._ended.put(None)

    async def _host(self) -> T:
        async with background(self._heed_caller):
            result = await self._work()
        return result

    async def _heed_caller(self) -> None:
        while not self.is_abandoned:
            self._beats += 1
            while not self.interruptions.empty():
                self._on_interrupt(self.interruptions.get())
            await trio.sleep(POLL_SECONDS)
        raise Interrupted("The caller has given up on this work.")
