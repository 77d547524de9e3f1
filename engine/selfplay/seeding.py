"""Fills the buffers before the first step, with no updates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from random import Random

from msgspec import Struct

from engine.config import SelfPlay
from engine.errors import AzrError
from engine.selfplay.buffer import Buffer, Pools, rng_for
from engine.selfplay.episode import Game, Proposal
from engine.selfplay.grading import outcome
from engine.selfplay.reasons import Reason
from engine.selfplay.task import Kind, Task
from engine.selfplay.task_file import Entry
from engine.support import log
from engine.support.concurrency import each, each_in_windows

SEEDING = -1  # stands for the step, before there is one
_REJECTS_SHOWN = 10  # on the terminal. The log has all.


class Seeded(Struct):
    """The buffers that the first step starts from, and the proposals that were made to fill them."""

    pools: Pools
    proposals: dict[str, list[Proposal]]


async def seed_buffers(
    game: Game, kinds: Mapping[str, Kind], seed: int, entries: Sequence[Entry] = ()
) -> Seeded:
    """Starts from the identity tasks and the valid `entries`, then adds what the model proposes."""
    settings = game.settings
    buffers = {name: Buffer(settings, tasks) for name, tasks in first_pools(settings, kinds).items()}
    if entries:
        await _add_entries(game, kinds, buffers, entries, rng_for(seed, "file"))

    proposals: dict[str, list[Proposal]] = {name: [] for name in kinds}

    async def fill(kind: Kind) -> None:
        proposals[kind.name] = await _fill(game, kind, buffers, seed)

    if settings.propose:
        await each(fill, [kind for kind in kinds.values() if not kind.builds_on])
        await each(fill, [kind for kind in kinds.values() if kind.builds_on])
    elif bare := [name for name in kinds if not buffers[name]]:
        raise AzrError(f"selfplay.seed_file has no valid {bare[0]} task. Remove it from selfplay.kinds.")
    log.info("buffers seeded", **{name: len(buffers[name]) for name in kinds})
    return Seeded({name: tuple(buffer) for name, buffer in buffers.items()}, proposals)


def first_pools(settings: SelfPlay, kinds: Mapping[str, Kind]) -> Pools:
    """What the buffers hold before any seed."""
    if settings.start == "identity" and settings.propose:
        return {name: [kind.identity] for name, kind in kinds.items()}
    return {name: [] for name in kinds}


async def _add_entries(
    game: Game, kinds: Mapping[str, Kind], buffers: dict[str, Buffer], entries: Sequence[Entry], rng: Random
) -> None:
    """Puts each entry through the gates, and names those that fail."""

    async def admit(entry: Entry) -> Task | Reason:
        return await outcome(game.admit(kinds.get(entry.kind.name, entry.kind), entry.draft))

    rejected: Counter[str] = Counter()
    async for entry, result in each_in_windows(admit, entries):
        if isinstance(result, Task):
            buffers.setdefault(entry.kind.name, Buffer(game.settings)).add(result, rng)
            continue
        rejected[result.value] += 1
        report = log.warning if rejected.total() <= _REJECTS_SHOWN else log.debug
        report("seed rejected", at=entry.place, kind=entry.kind.name, reason=result.value)
    log.info("seed file read", valid=len(entries) - rejected.total(), rejected=dict(rejected))


async def _fill(game: Game, kind: Kind, buffers: Mapping[str, Buffer], seed: int) -> list[Proposal]:
    """Has the model propose a batch at a time, until the kind's buffer is full enough."""
    settings = game.settings
    size = settings.batch_size
    enough = min(settings.seed_batches * size, settings.buffer_size)
    buffer = buffers[kind.name]
    proposals: list[Proposal] = []
    for _ in range(settings.seed_rounds):
        if len(buffer) >= enough:
            break
        rngs = [rng_for(seed, "seeding", kind.name, len(proposals) + index) for index in range(size)]
        batch = await each(partial(game.propose, kind, buffers, SEEDING), rngs)
        proposals += batch
        for proposal, rng in zip(batch, rngs, strict=True):
            if proposal.task is not None:
                buffer.add(proposal.task, rng)
    return proposals
