"""Counters of live work. The parts that work move them, and the monitor and the stall watch read them."""

import math
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import trio

from engine.errors import AzrError

EPISODE_STAGES = ("proposing", "validating", "solving", "grading")
# A sampler counts as busy while even one long request is open, so any other part that is nearly full is the
# better suspect.
PARTS = ("learner", "sandbox", "sync", "evaluation", "sampler")
JOB_BUCKETS = (0.002, 0.005, 0.02, 0.1, 0.5, 2, 10, 60, math.inf)  # upper ends, in seconds
_NEARLY_FULL = 0.9
_WINDOW_STEPS = 3


class Busy:
    """Counts the work inside a part, and adds up the time for which it fills the part's `capacity`."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.inside = 0
        self.capacity = 1
        self._held = False
        self._now = now
        # Seconds so far, since when, and the share filled since. It is one value, as other threads read it.
        self._filled = (0.0, 0.0, 0.0)

    def add(self, count: int) -> None:
        self.inside += count
        share = 0 if self._held else min(1, self.inside / self.capacity)
        self._filled = (self.seconds(), self._now(), share)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Inside, the part's work waits for another's turn to end, and is not counted."""
        self._held = True
        self.add(0)
        try:
            yield
        finally:
            self._held = False
            self.add(0)

    def seconds(self) -> float:
        seconds, since, share = self._filled
        return seconds + (self._now() - since) * share

    def __enter__(self) -> None:
        self.add(1)

    def __exit__(self, *_: object) -> None:
        self.add(-1)


class _Reading(NamedTuple):
    """The counters at one moment."""

    time: float
    tokens: int
    busy_seconds: dict[str, float]


class Activity:
    """What a run, or an evaluation, is doing now and has done so far."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self.stage = "starting"
        self.steps_done = 0
        self.tokens = 0  # sampled
        self.retries = 0
        self.restarts: Counter[str] = Counter()  # by part
        self.episodes = dict.fromkeys(EPISODE_STAGES, 0)
        self.finished: Counter[tuple[int, str]] = Counter()  # episodes, by open step and kind
        self.servers: dict[str, str] = {}  # URLs by name
        self.busy = {part: Busy(now) for part in PARTS}
        self.scoring = Busy(now)  # batches that wait for their rewards
        self.jobs = [0] * len(JOB_BUCKETS)  # the sandbox's, by how long they took
        self.job_seconds = 0.0
        self._ticks = 0
        self._step_ends = deque([self._read()], _WINDOW_STEPS + 1)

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

    @contextmanager
    def sandbox_job(self) -> Iterator[None]:
        start = self._now()
        with self.busy["sandbox"]:
            yield
        seconds = self._now() - start
        self.jobs[bisect_left(JOB_BUCKETS, seconds)] += 1
        self.job_seconds += seconds

    def tick(self) -> None:
        """Tells the stall watch of work that nothing else here counts."""
        self._ticks += 1

    def begin_training(self, step: int) -> None:
        self.stage = "training"
        self.steps_done = step
        self.finished.clear()
        self._step_ends = deque([self._read()], _WINDOW_STEPS + 1)

    def end_step(self) -> dict[str, float]:
        """Returns each part's busy seconds since the step before."""
        before = self._step_ends[-1]
        now = self._read()
        self._step_ends.append(now)
        return {part: now.busy_seconds[part] - before.busy_seconds[part] for part in PARTS}

    def shares(self) -> dict[str, float]:
        """Each part's busy share of the last few steps and the open one."""
        before = self._step_ends[0]
        now = self._read()
        elapsed = max(now.time - before.time, 1e-9)
        return {part: (now.busy_seconds[part] - before.busy_seconds[part]) / elapsed for part in PARTS}

    def token_rate(self) -> float:
        """Tokens sampled in a second, over the last few steps and the open one."""
        before = self._step_ends[0]
        return (self.tokens - before.tokens) / max(self._now() - before.time, 1e-9)

    def bottleneck(self) -> str:
        """The part that limits the run."""
        shares = self.shares()
        return max(PARTS, key=lambda part: min(shares[part], _NEARLY_FULL))

    async def watch_for_stall(self, patience: float) -> None:
        """The deadline of every wait that has no other: raises after `patience` seconds with no change."""
        seen = None
        since = trio.current_time()
        while True:
            inside = [busy.inside for busy in self.busy.values()]
            state = (self.stage, self.steps_done, self.tokens, self._ticks, inside)
            if state != seen:
                seen = state
                since = trio.current_time()
            elif trio.current_time() - since >= patience:
                break
            await trio.sleep(patience / 10)
        parts = self.busy | {"reward": self.scoring}
        awaited = [part for part, busy in parts.items() if busy.inside] or ["learner"]
        raise AzrError(
            f"Nothing has finished for {patience:g} s while {self.stage}, waiting for the "
            f"{' and the '.join(awaited)}. If it is only slow, raise stall_seconds."
        )

    def _read(self) -> _Reading:
        return _Reading(self._now(), self.tokens, {part: busy.seconds() for part, busy in self.busy.items()})
