"""Bounds how often each part may be started again."""

from collections import Counter

from engine.errors import AzrError
from engine.support import log
from engine.support.activity import Activity


class Restarts:
    """Each part's allowance of restarts. Only a checkpoint renews it, so a lasting fault ends the run."""

    def __init__(self, allowance: int, activity: Activity) -> None:
        self._allowance = allowance
        self._activity = activity
        self._recent: Counter[str] = Counter()

    def spend(self, part: str, cause: BaseException) -> None:
        """Counts a restart of `part`, or raises with `cause` if it has none left."""
        if not self._allowance:
            raise AzrError(str(cause))
        if self._recent[part] >= self._allowance:
            raise AzrError(f"{cause} That is {self._recent[part] + 1} times since the last checkpoint.")
        self._recent[part] += 1
        self._activity.restarts[part] += 1
        log.warning("restarting", part=part, cause=str(cause))

    def renew(self) -> None:
        self._recent.clear()
