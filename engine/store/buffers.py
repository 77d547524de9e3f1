"""Rebuilds a run's buffers from its database."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from engine.config import Config
from engine.selfplay.buffer import Buffers
from engine.selfplay.seeding import SEEDING
from engine.selfplay.task import Task
from engine.store import database
from engine.store.listing import as_record


def read_buffers(run: Path, config: Config, kinds: Collection[str], version: int) -> Buffers:
    """The buffers after `version` steps, made by committing the same new tasks to the same seeds."""
    tasks: dict[int, dict[str, list[Task]]] = defaultdict(lambda: defaultdict(list))
    query = "SELECT * FROM tasks WHERE new AND step < ? ORDER BY step, kind, episode"
    for row in database.select(run, query, version):
        record = as_record("tasks", row)
        tasks[record.step][record.kind].append(
            Task(record.program, record.inputs, record.outputs, record.message)
        )
    buffers = Buffers(config, {kind: [] for kind in kinds} | tasks[SEEDING])
    for step in range(version):
        buffers.take_pools(step)
        for kind in kinds:
            buffers.commit(step, kind, tasks[step][kind])
    return buffers
