"""Ways of waiting that trio leaves to its users."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

import trio

from engine.errors import first


async def each[T, R](function: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """Runs `function` on all items at once. Results are in the items' order, whichever finished first."""
    results: dict[int, R] = {}

    async def run(index: int, item: T) -> None:
        results[index] = await function(item)

    async with trio.open_nursery() as nursery:
        for index, item in enumerate(items):
            nursery.start_soon(run, index, item)
    return [results[index] for index in range(len(results))]


async def each_in_windows[T, R](
    function: Callable[[T], Awaitable[R]], items: Sequence[T], window: int = 256
) -> AsyncIterator[tuple[T, R]]:
    """Yields each item with its result, in order. At most `window` of them run at once."""
    for start in range(0, len(items), window):
        some = items[start : start + window]
        for pair in zip(some, await each(function, some), strict=True):
            yield pair


@asynccontextmanager
async def background(*functions: Callable[[], Awaitable[object]]) -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks are cancelled when the block ends."""
    async with trio.open_nursery() as nursery:
        for function in functions:
            nursery.start_soon(function)
        yield nursery
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def until(event: trio.Event) -> AsyncIterator[None]:
    """Cancels the block once `event` is set."""

    async def cancel() -> None:
        await event.wait()
        nursery.cancel_scope.cancel()

    async with background(cancel) as nursery:
        yield


@contextmanager
def on_failure(handle: Callable[[BaseException], None]) -> Iterator[None]:
    """Gives `handle` the error that ends the block, in place of raising it."""
    try:
        yield
    except* (Exception, SystemExit) as failures:
        handle(first(failures))


class StoppableClock:
    """Time limits that stand still while the clock is stopped."""

    def __init__(self) -> None:
        self._stopped = False
        self._left: dict[trio.CancelScope, float] = {}  # seconds, as of the last stop

    @contextmanager
    def move_on_after(self, seconds: float) -> Iterator[trio.CancelScope]:
        with trio.move_on_after(math.inf if self._stopped else seconds) as scope:
            self._left[scope] = seconds
            try:
                yield scope
            finally:
                del self._left[scope]

    async def sleep(self, seconds: float) -> None:
        with self.move_on_after(seconds):
            await trio.sleep_forever()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self._stopped = True
        for scope in self._left:
            self._left[scope] = scope.deadline - trio.current_time()
            scope.deadline = math.inf
        try:
            yield
        finally:
            self._stopped = False
            for scope, seconds in self._left.items():
                scope.deadline = trio.current_time() + seconds


class RisingValue:
    """A number that only rises, and that tasks can wait on."""

    def __init__(self, value: int = 0) -> None:
        self.value = value
        self._rose = trio.Event()

    def rise(self, value: int) -> None:
        self.value = value
        self._rose.set()
        self._rose = trio.Event()

    async def reach(self, value: int) -> None:
        await trio.lowlevel.checkpoint()
        while self.value < value:
            await self._rose.wait()
