"""A second event loop, for code that cannot be trusted to leave the first one free."""

import math
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial

import trio


class SideLoop:
    """A trio loop in a thread of its own, which lasts as long as this object."""

    def __init__(self) -> None:
        started: Future[trio.lowlevel.TrioToken] = Future()
        dropped = trio.Event()

        async def idle() -> None:
            started.set_result(trio.lowlevel.current_trio_token())
            await dropped.wait()

        threading.Thread(target=trio.run, args=(idle,), name="azr-side-loop", daemon=True).start()
        self.token = started.result()
        weakref.finalize(self, self.token.run_sync_soon, dropped.set).atexit = False


async def call_on[T](token: trio.lowlevel.TrioToken, work: Callable[[], Awaitable[T]]) -> T:
    """Runs `work` on the loop that has this token. A caller that is cancelled leaves it behind."""
    return await in_abandoned_thread(partial(trio.from_thread.run, work, trio_token=token))


async def in_abandoned_thread[T](work: Callable[[], T]) -> T:
    """Runs `work` in a thread, which is left behind on a cancel. One that hangs holds up no other."""
    limiter = trio.CapacityLimiter(math.inf)
    return await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=limiter)
