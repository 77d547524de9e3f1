"""The memory of valid tasks that references and fallback tasks are drawn from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

from msgspec.structs import replace

from engine.config import Config, SelfPlay
from engine.selfplay.structure import structure
from engine.selfplay.task import Task

# Each kind's tasks at one moment.
Pools = Mapping[str, Sequence[Task]]


def rng_for(seed: int, *place: object) -> Random:
    """The random numbers for one place in a run.

    Draws depend on the seed and on where they are made, never on when. So a run has no random state.
    """
    return Random(repr((seed, *place)))


class Offer(NamedTuple):
    """A valid task for a buffer, and the share of probes that solved it."""

    task: Task
    success_rate: float | None


class Buffer(Sequence[Task]):
    """Holds each task once. When it is full, a new task takes the place of a random one."""

    def __init__(self, settings: SelfPlay, tasks: Iterable[Task] = ()) -> None:
        self._settings = settings
        self._tasks: list[Task] = []
        self._keys: set[bytes] = set()
        self._turned_away: dict[bytes, None] = {}  # the keys of the latest new tasks that were not kept
        self._structures: Counter[str] = Counter()  # counted only under a limit
        rng = Random(0)
        for task in tasks:
            self.add(task, rng)

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, index: Any) -> Any:
        return self._tasks[index]

    def __contains__(self, task: object) -> bool:
        """Whether the task is a repeat: it has been seen, or its structure is at the limit."""
        assert isinstance(task, Task)
        key = task.key()
        if key in self._keys or key in self._turned_away:
            return True
        # The proposer of many inputs is handed its program, and is not to blame for it.
        return len(task.inputs) == 1 and self._is_at_limit(task)

    def consider(self, offer: Offer, rng: Random) -> bool:
        """Adds the task if the settings say to keep it, and returns whether it was new."""
        if offer.task in self:
            return False
        if self._settings.keeps(offer.success_rate) and not self._is_at_limit(offer.task):
            self.add(offer.task, rng)
            return True
        self._turned_away[offer.task.key()] = None
        if len(self._turned_away) > self._settings.buffer_size:
            del self._turned_away[next(iter(self._turned_away))]
        return True

    def add(self, task: Task, rng: Random) -> None:
        """Adds the task, unless it is here already."""
        key = task.key()
        if key in self._keys:
            return
        self._keys.add(key)
        self._count(task, +1)
        if len(self) < self._settings.buffer_size:
            self._tasks.append(task)
            return
        slot = rng.randrange(len(self))
        evicted = self._tasks[slot]
        self._keys.remove(evicted.key())
        self._count(evicted, -1)
        self._tasks[slot] = task

    def copy(self) -> Buffer:
        copy = Buffer(self._settings)
        copy._tasks = self._tasks.copy()
        copy._keys = self._keys.copy()
        copy._turned_away = self._turned_away.copy()
        copy._structures = self._structures.copy()
        return copy

    def _is_at_limit(self, task: Task) -> bool:
        limit = self._settings.structure_limit
        return limit is not None and self._structures[structure(task.program)] >= limit

    def _count(self, task: Task, change: int) -> None:
        if self._settings.structure_limit is None:
            return
        shape = structure(task.program)
        self._structures[shape] += change
        if not self._structures[shape]:
            del self._structures[shape]


class Buffers:
    """Every kind's buffer, and the earlier views of them that the steps to come will draw from.

    Committing the same new tasks to the same seeds gives the same buffers, which is how a run resumes.
    """

    def __init__(self, config: Config, seeds: Pools) -> None:
        self._config = config
        self._buffers = {kind: Buffer(config.selfplay, tasks) for kind, tasks in seeds.items()}
        self._seeds = {kind: buffer.copy() for kind, buffer in self._buffers.items()}
        self._views: dict[int, dict[str, Sequence[Task]]] = defaultdict(dict)

    def commit(self, step: int, kind: str, offers: Iterable[Offer | None]) -> list[bool]:
        """Adds a step's tasks, and returns whether each was new. A kind's steps must come in order."""
        buffer = self._buffers[kind]
        rng = rng_for(self._config.seed, step, kind, "evictions")
        born = [offer and offer._replace(task=replace(offer.task, born=step)) for offer in offers]
        new = [offer is not None and buffer.consider(offer, rng) for offer in born]
        self._views[step + self._config.max_lag + 1][kind] = buffer.copy()
        return new

    def take_pools(self, step: int) -> Pools:
        """What `step` draws from: the buffers as committed through step - max_lag - 1."""
        return {**self._seeds, **self._views.pop(step, {})}

    def tasks(self) -> Pools:
        """What the buffers hold now."""
        return {kind: tuple(buffer) for kind, buffer in self._buffers.items()}

    def size(self, kind: str) -> int:
        return len(self._buffers[kind])
