"""structlog, set up to write every event to a file as JSON and to show the main ones."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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

    with path.open("ab", buffering=0) as file:
        structlog.configure(
            processors=[
                show,
                structlog.contextvars.merge_contextvars,
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper("iso"),
                structlog.processors.format_exc_info,
                structlog.processors.JSONRenderer(
                    lambda event, **options: json.dumps(event, **options).encode()
                ),
            ],
            logger_factory=structlog.BytesLoggerFactory(file),
        )
        try:
            yield
        except BaseException:
            with suppress(OSError):  # The failure may be a full disk.
                structlog.get_logger().exception("run failed")
            raise
        finally:
            structlog.reset_defaults()
