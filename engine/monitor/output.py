"""A stream that can hold up no run, whatever its reader does."""

from contextlib import suppress
from queue import Full, Queue
from threading import Thread
from typing import Any, TextIO

_MOST_WAITING = 10_000  # writes. Past that, a reader that has paused loses some.


class Output:
    """Writes to `stream` from a thread, between `start` and `finish`.

    `is_broken` turns true once the reader has gone, as after `| head`.
    """

    def __init__(self, stream: TextIO) -> None:
        self.is_broken = False
        self._stream = stream
        self._waiting: Queue[str | None] = Queue(_MOST_WAITING)
        self._thread = Thread(target=self._pass_on, name="azr-output", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Waits until all is written."""
        self._waiting.put(None)
        self._thread.join()

    def write(self, text: str) -> None:
        with suppress(Full):
            self._waiting.put_nowait(text)

    def flush(self) -> None:
        """Does nothing, since each write is flushed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _pass_on(self) -> None:
        for text in iter(self._waiting.get, None):
            try:
                self._stream.write(text)
                self._stream.flush()
            except OSError, ValueError:
                self.is_broken = True
