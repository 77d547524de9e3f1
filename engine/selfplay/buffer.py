"""The memory of valid tasks that references and fallback tasks are drawn from."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from random import Random

from msgspec.structs import replace

from engine.config import Config
from engine.selfplay.task import Task

# Each kind's tasks at one moment.
Pools = Mapping[str, Sequence[Task]]


def rng_for(seed: int, *place: object) -> Random:
    """The random numbers for one place in a run.

    Draws depend on the seed and on where they are made, never on when. So a run has no random state.
    """
    return Random(repr((seed, *place)))


class Buffer:
    """Holds each task once. When it is full, a new task takes the place of a random one."""

    def __init__(self, capacity: int, tasks: Iterable[Task] = ()) -> None:
        self._capacity = capacity
        self._keys: set[bytes] = set()
        self.tasks: list[Task] = []
        rng = Random(0)
        for task in tasks:
            self.add(task, rng)

    def add(self, task: Task, rng: Random) -> bool:
        """Adds the task, and returns whether it was new."""
        key = task.key()
        if key in self._keys:
            return False
        self._keys.add(key)
        if len(self.tasks) < self._capacity:
            self.tasks.append(task)
        else:
            slot = rng.randrange(self._capacity)
            self._keys.remove(self.tasks[slot].key())
            self.tasks[slot] = task
        return True


class Buffers:
    """Every kind's buffer, and the earlier views of them that the steps to come will draw from.

    Committing the same new tasks to the same seeds gives the same buffers, which is how a run resumes.
    """

    def __init__(self, config: Config, seeds: Pools) -> None:
        self._config = config
        self._seeds = seeds
        self._buffers = {kind: Buffer(config.selfplay.buffer_size, tasks) for kind, tasks in seeds.items()}
        self._views: dict[int, dict[str, Sequence[Task]]] = defaultdict(dict)

    def commit(self, step: int, kind: str, tasks: Iterable[Task | None]) -> list[bool]:
        """Adds a step's tasks, and returns whether each was new. A kind's steps must come in order."""
        buffer = self._buffers[kind]
        rng = rng_for(self._config.seed, step, kind, "evictions")
        new = [task is not None and buffer.add(replace(task, born=step), rng) for task in tasks]
        self._views[step + self._config.max_lag + 1][kind] = tuple(buffer.tasks)
        return new

    def take_pools(self, step: int) -> Pools:
        """What `step` draws from: the buffers as committed through step - max_lag - 1."""
        return {**self._seeds, **self._views.pop(step, {})}

    def tasks(self) -> Pools:
        """What the buffers hold now."""
        return {kind: tuple(buffer.tasks) for kind, buffer in self._buffers.items()}

    def size(self, kind: str) -> int:
        return len(self._buffers[kind].tasks)
