"""Why and how a run stops early."""

import signal
from collections.abc import AsyncIterator

import structlog
import trio

from engine.errors import Interrupted
from engine.support.activity import Activity

log = structlog.get_logger()

FLAGGED = 3  # the exit status after a flag has stopped the run


class Stopping:
    """While steps are running, a stop waits for a checkpoint. At any other time there is nothing to save."""

    def __init__(self, activity: Activity, run: object) -> None:
        self._activity = activity
        self._run = run
        self.event = trio.Event()
        self._cause: tuple[str, int] | None = None

    def request(self, cause: str, status: int = FLAGGED) -> None:
        if self._cause is None:
            self._cause = cause, status
            self.event.set()
            if self._activity.stage != "training":
                self.check("before training")
            self._activity.stage = "stopping"
            log.info("checkpointing before the stop; Ctrl-C skips that")

    def check(self, when: str) -> None:
        """Raises if a stop has been requested."""
        if self._cause:
            cause, status = self._cause
            raise Interrupted(f"Stopped by {cause} {when}. The same command resumes {self._run}.", status)

    async def watch(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGINT:  # A scheduler may send SIGTERM more than once.
                self.check("without a last checkpoint")
            self.request(signal.Signals(number).name, 128 + number)
