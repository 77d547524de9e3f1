"""Rebuilds a run's buffers from its database."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from engine.config import Config
from engine.selfplay.buffer import Buffers, Offer
from engine.selfplay.seeding import SEEDING
from engine.selfplay.task import Task
from engine.store import database
from engine.store.listing import as_record


def read_buffers(run: Path, config: Config, kinds: Collection[str], version: int) -> Buffers:
    """The buffers after `version` steps, made by committing the same new tasks to the same seeds."""
    offers: dict[int, dict[str, list[Offer]]] = defaultdict(lambda: defaultdict(list))
    query = "SELECT * FROM tasks WHERE new AND step < ? ORDER BY step, kind, episode"
    for row in database.select(run, query, version):
        record = as_record("tasks", row)
        task = Task(record.program, record.inputs, record.outputs, record.message)
        offers[record.step][record.kind].append(Offer(task, record.success_rate))
    seeds = {kind: [offer.task for offer in offered] for kind, offered in offers[SEEDING].items()}
    buffers = Buffers(config, {kind: [] for kind in kinds} | seeds)
    for step in range(version):
        buffers.take_pools(step)
        for kind in kinds:
            buffers.commit(step, kind, offers[step][kind])
    return buffers
