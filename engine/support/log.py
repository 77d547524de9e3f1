"""The log of events. Whoever started the work may listen, and otherwise events are dropped.

Listeners are held in context variables, so runs in different threads stay apart and no global is set.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Literal, NamedTuple

Level = Literal["debug", "info", "warning"]


class Event(NamedTuple):
    name: str
    level: Level
    details: Mapping[str, object]
    context: Mapping[str, object]  # from the enclosing `within`


_listener: ContextVar[Callable[[Event], None] | None] = ContextVar("listener", default=None)
_context: ContextVar[Mapping[str, object]] = ContextVar("context", default=MappingProxyType({}))


def debug(name: str, /, **details: object) -> None:
    """Logs an event for the log file alone."""
    _emit(name, "debug", details)


def info(name: str, /, **details: object) -> None:
    _emit(name, "info", details)


def warning(name: str, /, **details: object) -> None:
    _emit(name, "warning", details)


@contextmanager
def listening(listener: Callable[[Event], None]) -> Iterator[None]:
    """Gives `listener` the events of this block, and of the tasks and threads that it starts."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def within(**context: object) -> Iterator[None]:
    """Marks the block's events with where they happened."""
    token = _context.set(context)
    try:
        yield
    finally:
        _context.reset(token)


def _emit(name: str, level: Level, details: Mapping[str, object]) -> None:
    if listener := _listener.get():
        listener(Event(name, level, details, _context.get()))
