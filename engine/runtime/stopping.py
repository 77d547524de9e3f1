"""Why and how a run stops early."""

import signal
from pathlib import Path

import trio

from engine.errors import Interrupted, Mismatch
from engine.support import log
from engine.support.threads import cause_of

FLAGGED = 3  # the exit status after a flag has stopped the run


class Stopping:
    """A run's request to stop.

    While the run is `training`, a stop waits for a checkpoint. At any other time there is nothing to save.
    """

    def __init__(self, run: Path) -> None:
        self.training = False
        self.event = trio.Event()
        self.advice = f"The same command resumes {run}."
        self._cause = ""
        self._status = 1
        self._failure: BaseException | None = None
        self._was_interrupted = False

    def request(self, cause: str, status: int = 1) -> None:
        """Asks for a stop, or raises if there is nothing to wait for. Only the first request counts."""
        if self.event.is_set():
            return
        self._cause = cause
        self._status = status
        self.event.set()
        if not self.training:
            self.raise_if_requested("before training")
        log.info("checkpointing before the stop; a second Ctrl-C skips that", cause=cause)

    def fail(self, error: BaseException) -> None:
        """Stops for an error, which is raised after the checkpoint, or at once if there is to be none."""
        if not self.training or isinstance(error, Mismatch | Interrupted):
            raise error
        if self.event.is_set():
            log.debug("error while stopping", error=repr(error))
            return
        self._failure = error
        self.request("an error")

    def interrupt(self, interruption: BaseException) -> None:
        """Stops for an exception in the caller's thread. Ctrl-C after another skips the checkpoint."""
        cause = cause_of(interruption)
        # Only Ctrl-C, since a scheduler may send SIGTERM more than once.
        if cause == signal.SIGINT.name and self._was_interrupted:
            self.raise_if_requested("without a last checkpoint")
        self._was_interrupted = True
        self.request(cause)

    def raise_if_requested(self, when: str) -> None:
        if self._failure:
            log.warning(f"stopped by an error {when}")
            raise self._failure
        if self.event.is_set():
            raise Interrupted(f"Stopped by {self._cause} {when}. {self.advice}", self._status)
