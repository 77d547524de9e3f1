"""Keeps clocks and unseeded random numbers from gated programs, however they are reached.

The functions themselves are replaced, before any module can take a reference to one. The kernel's
randomness and the process's id are closed by the seccomp filter.
"""

import _random
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any, NoReturn

CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
# These read the clock unless they are given a time, at this place among their arguments.
CALENDARS = {"gmtime": 0, "localtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
DRAWS = ("random", "getrandbits", "getstate")


class ChanceGuard:
    """Ends a job that reads a clock, or draws from a generator that it has not seeded.

    It does nothing until `refuse` is set. Code in the `trusted` files may do both: importing reads clocks,
    and some libraries shuffle their work.
    """

    def __init__(self) -> None:
        self.refuse: Callable[[str], NoReturn] | None = None
        self.trusted: tuple[str, ...] = ("<frozen importlib",)  # the beginnings of their names

    def install(self, needs_native_datetime: bool) -> None:
        for clock in CLOCKS:
            for name in (clock, f"{clock}_ns"):
                setattr(time, name, _Clock(self, getattr(time, name)))
        for name, place in CALENDARS.items():
            setattr(time, name, _Clock(self, getattr(time, name), place))
        self._guard_generators()
        if not needs_native_datetime:
            sys.modules["_datetime"] = None  # type: ignore[assignment]  # The one in Python asks `time`.

    def touch(self, what: str) -> None:
        """Refuses `what`, unless trusted code is on the stack."""
        if self.refuse is None:
            return
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_code.co_filename.startswith(self.trusted):
                return
            frame = frame.f_back
        self.refuse(what)

    def _guard_generators(self) -> None:
        """Gives `random`, which is not loaded yet, a guarded base for its generators."""
        real: Any = _random.Random
        seeded: set[int] = set()  # by id

        def seed(instance: object, value: object = None) -> None:
            real.seed(instance, value)
            if value is None:
                seeded.discard(id(instance))
            else:
                seeded.add(id(instance))

        def guarded(draw: Callable[..., object]) -> Callable[..., object]:
            def guarded_draw(instance: object, *arguments: object) -> object:
                if id(instance) not in seeded:
                    self.touch("a random number")
                return draw(instance, *arguments)

            return guarded_draw

        methods = {name: guarded(getattr(real, name)) for name in DRAWS}
        vars(_random)["Random"] = type("Random", (real,), {**methods, "seed": seed, "__init__": seed})


class _Clock:
    """Stands in for a function of `time`. It is an object, since a function in a class would be bound."""

    def __init__(
        self, guard: ChanceGuard, read: Callable[..., object], time_place: int = sys.maxsize
    ) -> None:
        self._guard = guard
        self._read = read
        self._time_place = time_place

    def __call__(self, *arguments: object) -> object:
        if len(arguments) <= self._time_place or arguments[self._time_place] is None:
            self._guard.touch("the clock")
        return self._read(*arguments)
