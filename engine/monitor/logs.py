"""structlog, set up to write every event to a file as JSON and to show the main ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import structlog
from structlog.typing import EventDict

from engine.monitor.terminal import Terminal


@contextmanager
def logging_to(path: Path, terminal: Terminal) -> Iterator[None]:
    """An exception that ends the block is logged with its traceback, which the terminal is spared."""

    def show(_logger: object, level: str, event: EventDict) -> EventDict:
        if level in ("info", "warning"):
            terminal.show(dict(event))
        return event

    with path.open("a", encoding="utf-8") as file:
        structlog.configure(
            processors=[
                show,
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper("iso"),
                structlog.processors.format_exc_info,
                structlog.processors.JSONRenderer(),
            ],
            logger_factory=structlog.WriteLoggerFactory(file),
        )
        try:
            yield
        except BaseException:
            structlog.get_logger().exception("run failed")
            raise
        finally:
            structlog.reset_defaults()
