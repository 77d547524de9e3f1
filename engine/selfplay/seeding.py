"""Fills the buffers before the first step, with no updates."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from random import Random

import structlog

from engine.concurrency import each
from engine.selfplay.buffer import Buffer
from engine.selfplay.episode import Game
from engine.selfplay.judge import Rejected
from engine.selfplay.kinds import KINDS
from engine.selfplay.task import Kind, Task
from engine.selfplay.task_file import Line

log = structlog.get_logger()


def rng_for(seed: int, *place: object) -> Random:
    """Draws depend on the seed and on where they are made, never on when."""
    return Random(repr((seed, *place)))


async def seed_buffers(game: Game, seed: int, given: Sequence[Line] = ()) -> dict[str, Buffer]:
    """Starts from the identity tasks and the valid `given` ones, then adds what the model proposes."""
    settings = game.settings
    kinds = [KINDS[name] for name in settings.kinds]
    for kind in kinds:
        await game.check_limits(kind)
    buffers = {
        name: Buffer(settings.buffer_size, [kind.identity] if settings.start == "identity" else [])
        for name, kind in KINDS.items()
    }
    rejected: Counter[str] = Counter()

    async def revalidate(line: Line) -> Task | None:
        try:
            return await game.admit(KINDS[line.kind], line.draft())
        except Rejected as rejection:
            rejected[rejection.reason] += 1
            return None

    async def fill(kind: Kind) -> None:
        buffer, size = buffers[kind.name], settings.batch_size
        for first in range(0, settings.seed_rounds * size, size):
            if len(buffer.tasks) >= min(settings.seed_batches * size, settings.buffer_size):
                return
            pools = {name: buffers[name].tasks for name in KINDS}
            rngs = [rng_for(seed, "seeding", kind.name, first + index) for index in range(size)]
            proposals = await each(partial(game.propose, kind, pools, -1), rngs)
            for proposal, rng in zip(proposals, rngs, strict=True):
                if proposal.task is not None:
                    buffer.add(proposal.task, rng)

    if given:
        rng = rng_for(seed, "file")
        for line, task in zip(given, await each(revalidate, given), strict=True):
            if task is not None:
                buffers[line.kind].add(task, rng)
        log.info("seed file read", valid=len(given) - rejected.total(), rejected=dict(rejected))
    await each(fill, [kind for kind in kinds if not kind.builds_on])
    await each(fill, [kind for kind in kinds if kind.builds_on])
    log.info("buffers seeded", **{kind.name: len(buffers[kind.name].tasks) for kind in kinds})
    return buffers
