"""The engine's log file: a line of JSON for each event."""

import json
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from engine.support.log import Event


@contextmanager
def open_log(path: Path) -> Iterator[Callable[[Event], None]]:
    """Yields a writer of events. An exception that ends the block is logged with its traceback."""
    with path.open("ab", buffering=0) as file:

        def write(name: str, level: str, details: Mapping[str, object]) -> None:
            timestamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            line = {**details, "event": name, "level": level, "timestamp": timestamp}
            with suppress(OSError):  # On a full disk, the run has a better error to report.
                file.write(json.dumps(line, default=repr).encode() + b"\n")

        try:
            yield lambda event: write(event.name, event.level, {**event.context, **event.details})
        except BaseException:
            write("run failed", "error", {"exception": traceback.format_exc()})
            raise
