"""Bounds how often each part may be started again."""

from collections import Counter

import structlog

from engine.errors import AzrError

log = structlog.get_logger()


class Restarts:
    """A part's allowance is renewed with each checkpoint, so a fault that always recurs ends the run."""

    def __init__(self, allowance: int) -> None:
        self._allowance = allowance
        self._recent: Counter[str] = Counter()
        self.total: Counter[str] = Counter()

    def spend(self, part: str, cause: BaseException) -> None:
        if self._recent[part] >= self._allowance:
            times = f" That is {self._recent[part] + 1} times since the last checkpoint." * bool(
                self._allowance
            )
            raise AzrError(f"{cause}{times}")
        self._recent[part] += 1
        self.total[part] += 1
        log.warning("restarting", part=part, cause=str(cause))

    def renew(self) -> None:
        self._recent.clear()
