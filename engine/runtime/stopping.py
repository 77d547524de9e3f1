"""Why and how a run stops early."""

import signal
from pathlib import Path

import trio

from engine.errors import Interrupted
from engine.support import log
from engine.support.threads import cause_of

FLAGGED = 3  # the exit status after a flag has stopped the run


class Stopping:
    """A run's request to stop.

    While the run is `training`, a stop waits for a checkpoint. At any other time there is nothing to save.
    """

    def __init__(self, run: Path) -> None:
        self._run = run
        self.training = False
        self.event = trio.Event()
        self._cause = ""
        self._status = 1

    def request(self, cause: str, status: int = 1) -> None:
        """Asks for a stop, or raises if there is nothing to wait for. Only the first request counts."""
        if self.event.is_set():
            return
        self._cause = cause
        self._status = status
        self.event.set()
        if not self.training:
            self.raise_if_requested("before training")
        log.info("checkpointing before the stop; Ctrl-C skips that")

    def interrupt(self, interruption: BaseException) -> None:
        """Stops for an exception in the caller's thread. Ctrl-C during a stop skips the checkpoint."""
        cause = cause_of(interruption)
        if cause == signal.SIGINT.name:  # and no other, since a scheduler may send SIGTERM more than once
            self.raise_if_requested("without a last checkpoint")
        self.request(cause)

    def raise_if_requested(self, when: str) -> None:
        if self.event.is_set():
            message = f"Stopped by {self._cause} {when}. The same command resumes {self._run}."
            raise Interrupted(message, self._status)
