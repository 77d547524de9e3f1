"""Fills the buffers before the first step, with no updates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import structlog
from msgspec import Struct

from engine.errors import AzrError
from engine.selfplay.buffer import Buffer, Pools, rng_for
from engine.selfplay.episode import Game, Proposal
from engine.selfplay.judge import Rejected
from engine.selfplay.task import Kind, Task
from engine.selfplay.task_file import Entry
from engine.support.concurrency import each

log = structlog.get_logger()

SEEDING = -1  # stands for the step, before there is one
_WINDOW = 256  # lines of a seed file that are judged at once


class Seeded(Struct):
    pools: Pools
    proposals: dict[str, list[Proposal]]


async def seed_buffers(
    game: Game, kinds: Mapping[str, Kind], seed: int, given: Sequence[Entry] = ()
) -> Seeded:
    """Starts from the identity tasks and the valid `given` ones, then adds what the model proposes."""
    settings = game.settings
    identity = settings.start == "identity" and settings.propose
    buffers = {name: Buffer(settings.buffer_size, [kind.identity] * identity) for name, kind in kinds.items()}
    proposals: dict[str, list[Proposal]] = {name: [] for name in kinds}
    rejected: Counter[str] = Counter()

    async def revalidate(entry: Entry) -> Task | None:
        try:
            return await game.admit(kinds.get(entry.kind.name, entry.kind), entry.draft)
        except Rejected as rejection:
            rejected[rejection.reason.value] += 1
            return None

    async def fill(kind: Kind) -> None:
        buffer = buffers[kind.name]
        size = settings.batch_size
        for first in range(0, settings.seed_rounds * size, size):
            if len(buffer.tasks) >= min(settings.seed_batches * size, settings.buffer_size):
                return
            pools = {name: other.tasks for name, other in buffers.items()}
            rngs = [rng_for(seed, "seeding", kind.name, first + index) for index in range(size)]
            batch = await each(partial(game.propose, kind, pools, SEEDING), rngs)
            proposals[kind.name] += batch
            for proposal, rng in zip(batch, rngs, strict=True):
                if proposal.task is not None:
                    buffer.add(proposal.task, rng)

    rng = rng_for(seed, "file")
    for start in range(0, len(given), _WINDOW):
        window = given[start : start + _WINDOW]
        for entry, task in zip(window, await each(revalidate, window), strict=True):
            if task is not None:
                buffers.setdefault(entry.kind.name, Buffer(settings.buffer_size)).add(task, rng)
    if given:
        log.info("seed file read", valid=len(given) - rejected.total(), rejected=dict(rejected))
    if settings.propose:
        await each(fill, [kind for kind in kinds.values() if not kind.builds_on])
        await each(fill, [kind for kind in kinds.values() if kind.builds_on])
    elif bare := [name for name in kinds if not buffers[name].tasks]:
        raise AzrError(f"selfplay.seed_file has no valid {bare[0]} task. Remove it from selfplay.kinds.")
    log.info("buffers seeded", **{name: len(buffers[name].tasks) for name in kinds})
    return Seeded({name: tuple(buffer.tasks) for name, buffer in buffers.items()}, proposals)
