"""Counters of a live run, which the runtime moves and the views read."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from engine.errors import AzrError
from engine.messages import Completion, Request
from engine.sampling import Sampler

EPISODE_STAGES = ("proposing", "validating", "solving", "grading")
# A sampler counts as busy while even one long request is open, so any other part that is nearly full is the
# better suspect.
PARTS = ("learner", "sandbox", "sync", "evaluation", "sampler")
_NEARLY_FULL = 0.9
_WINDOW_STEPS = 3


class Busy:
    """Counts the work inside a part, and adds up the time for which it fills the part's `capacity`."""

    def __init__(self, now: Callable[[], float], capacity: int = 1) -> None:
        self.inside = 0
        self.capacity = capacity
        self._now = now
        self._filled = (0.0, 0.0, 0.0)  # seconds so far, since when, and the share filled since

    def add(self, count: int) -> None:
        self.inside += count
        self._filled = (self.seconds(), self._now(), min(1, self.inside / self.capacity))

    def seconds(self) -> float:
        seconds, since, share = self._filled
        return seconds + (self._now() - since) * share

    def __enter__(self) -> None:
        self.add(1)

    def __exit__(self, *_: object) -> None:
        self.add(-1)


class Activity:
    def __init__(self, steps: int, now: Callable[[], float] = time.monotonic) -> None:
        self.steps = steps
        self._now = now
        self.stage = "starting"
        self.steps_done = self.tokens = self.retries = self._ticks = 0
        self.episodes = dict.fromkeys(EPISODE_STAGES, 0)
        self.finished: Counter[tuple[int, str]] = Counter()  # episodes, by open step and kind
        self.servers: dict[str, str] = {}  # URLs by name
        self.busy = {part: Busy(now) for part in PARTS}
        self._marks = deque([self._mark()], _WINDOW_STEPS + 1)

    @property
    def episodes_open(self) -> int:
        return sum(self.episodes.values())

    @contextmanager
    def episode_in(self, stage: str) -> Iterator[None]:
        self.episodes[stage] += 1
        try:
            yield
        finally:
            self.episodes[stage] -= 1

    async def sample(self, sampler: Sampler, request: Request) -> list[Completion]:
        """Asks `sampler`, and counts its busy time and its tokens."""
        with self.busy["sampler"]:
            completions = await sampler.sample(request)
        self.tokens += sum(len(completion.tokens) for completion in completions)
        return completions

    def tick(self) -> None:
        """Tells the stall watch of work that nothing else here counts."""
        self._ticks += 1

    def count_retry(self) -> None:
        self.retries += 1

    def begin(self, step: int) -> None:
        self.stage = "training"
        self.steps_done = step
        self.finished.clear()
        self._marks = deque([self._mark()], _WINDOW_STEPS + 1)

    def end_step(self) -> dict[str, float]:
        """Each part's busy seconds since the step before."""
        _, before = self._marks[-1]
        mark = self._mark()
        self._marks.append(mark)
        return {part: seconds - before[part] for part, seconds in mark[1].items()}

    def shares(self) -> dict[str, float]:
        """Each part's busy share of the last few steps and the open one."""
        start, before = self._marks[0]
        end, after = self._mark()
        return {part: (after[part] - before[part]) / max(end - start, 1e-9) for part in PARTS}

    def _mark(self) -> tuple[float, dict[str, float]]:
        return self._now(), {part: busy.seconds() for part, busy in self.busy.items()}

    async def watch(self, patience: float) -> None:
        """The deadline of every wait that has no other: raises after `patience` seconds with no change."""
        seen = None
        since = trio.current_time()
        while trio.current_time() - since < patience:
            state = (
                self.stage,
                self.steps_done,
                self.tokens,
                self._ticks,
                *(busy.inside for busy in self.busy.values()),
            )
            if state != seen:
                seen = state
                since = trio.current_time()
            await trio.sleep(patience / 10)
        waiting = [part for part in PARTS if self.busy[part].inside]
        awaited = f"the {' and the '.join(waiting or ['learner'])}"
        raise AzrError(
            f"Nothing has finished for {patience:g} s while {self.stage}, waiting for {awaited}. "
            "If it is only slow, raise stall_seconds."
        )


def bottleneck(shares: dict[str, float]) -> str:
    return max(PARTS, key=lambda part: min(shares[part], _NEARLY_FULL))
