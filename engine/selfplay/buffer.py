"""The memory of valid tasks that references and fallback tasks are drawn from."""

from collections.abc import Iterable, Mapping, Sequence
from random import Random

from engine.selfplay.task import Task

# Each kind's tasks at one moment.
Pools = Mapping[str, Sequence[Task]]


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
        """Whether the task was new."""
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
