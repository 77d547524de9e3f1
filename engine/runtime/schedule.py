"""When things happen. Three loops run side by side, and nothing else in a run waits on a version.

    admit    waits for the samplers to serve version s - max_lag, then starts step s's episodes
    feed     waits for a batch of the learner's step to fill, then hands it over
    publish  waits for the learner's next version, then loads it into the samplers

Lag is bounded because a sampler's version never falls: step s's tokens are all of version s - max_lag or
later, and it trains version s. Nothing deadlocks because step s waits only on steps before it.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Protocol

import trio

from engine.concurrency import Level, each
from engine.config import Config
from engine.errors import AzrError
from engine.messages import Batch, Update, Weights
from engine.monitor.progress import Progress
from engine.sampling import Sampler
from engine.selfplay.batches import Outcome, Round, Scored, score_proposer, score_solver
from engine.selfplay.buffer import Buffer, Pools
from engine.selfplay.episode import Episode, Game
from engine.selfplay.kinds import KINDS
from engine.selfplay.seeding import rng_for
from engine.selfplay.task import Kind, Task


class Learner(Protocol):
    async def send(self, batch: Batch) -> None: ...

    async def receive(self) -> tuple[Weights, Update]:
        """The next version, with the step that led to it."""


@dataclass
class _OpenStep:
    rounds: dict[str, Round] = field(default_factory=dict)
    batches: list[Scored] = field(default_factory=list)  # in the order that they filled
    filled: Level = field(default_factory=Level)

    def fill(self, batch: Scored) -> None:
        self.batches.append(batch)
        self.filled.rise(len(self.batches))


class Schedule:
    """Runs every step, given seeded buffers and samplers that serve version 0."""

    def __init__(
        self,
        config: Config,
        game: Game,
        buffers: Mapping[str, Buffer],
        sampler: Sampler,
        learner: Learner,
        record: Callable[[Outcome], Awaitable[None]],
        progress: Progress,
    ) -> None:
        self._config, self._game, self._buffers = config, game, buffers
        self._sampler, self._learner, self._record, self._progress = sampler, learner, record, progress
        self._served = Level()
        self._committed = {name: Level() for name in config.selfplay.kinds}  # how many steps
        self._open: dict[int, _OpenStep] = defaultdict(_OpenStep)
        # What each step to come will draw from.
        self._pools: dict[int, dict[str, tuple[Task, ...]]] = defaultdict(dict)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._admit, nursery)
            nursery.start_soon(self._feed)
            nursery.start_soon(self._publish)

    async def _admit(self, nursery: trio.Nursery) -> None:
        seeds = {name: tuple(buffer.tasks) for name, buffer in self._buffers.items()}
        for step in range(self._config.steps):
            await self._served.reach(step - self._config.max_lag)
            pools = seeds | self._pools.pop(step, {})
            for name in self._config.selfplay.kinds:
                nursery.start_soon(self._round, KINDS[name], pools, step)

    async def _round(self, kind: Kind, pools: Pools, step: int) -> None:
        config, buffer, state = self._config, self._buffers[kind.name], self._open[step]
        rngs = [rng_for(config.seed, step, kind.name, index) for index in range(config.selfplay.batch_size)]
        episodes = await each(partial(self._episode, kind, pools, step), rngs)
        solver = score_solver(kind.name, episodes, config)
        state.fill(solver)

        # Whether a task is new depends on all that precede it, so commits go in (step, episode) order.
        await self._committed[kind.name].reach(step)
        tasks = [episode.proposal.task for episode in episodes]
        new = [task is not None and buffer.add(task, rng) for task, rng in zip(tasks, rngs, strict=True)]
        self._pools[step + config.max_lag + 1][kind.name] = tuple(buffer.tasks)
        self._committed[kind.name].rise(step + 1)

        proposer = score_proposer(kind.name, episodes, new, config)
        state.rounds[kind.name] = Round(episodes, new, proposer, solver, len(buffer.tasks))
        state.fill(proposer)

    async def _episode(self, kind: Kind, pools: Pools, step: int, rng: Random) -> Episode:
        self._progress.episodes_started += 1
        episode = await self._game.play(kind, pools, step, rng)
        self._progress.episodes_finished += 1
        return episode

    async def _feed(self) -> None:
        count = 2 * len(self._config.selfplay.kinds)
        for step in range(self._config.steps):
            state = self._open[step]
            for number in range(1, count + 1):
                await state.filled.reach(number)
                scored = state.batches[number - 1]
                if not 0 <= (lag := scored.lag(step)) <= self._config.max_lag:
                    raise AzrError(
                        f"A sampler served version {step - lag} to step {step}, which max_lag rules out. "
                        "Is another program changing its weights?"
                    )
                await self._learner.send(scored.for_learner(self._config, last=number == count))

    async def _publish(self) -> None:
        previous = trio.current_time()
        for step in range(self._config.steps):
            weights, update = await self._learner.receive()
            start = trio.current_time()
            await self._sampler.load(weights)
            self._served.rise(weights.version)
            now, rounds = trio.current_time(), self._open.pop(step).rounds
            rounds = {name: rounds[name] for name in self._config.selfplay.kinds}
            await self._record(Outcome(step, rounds, update, weights, now - previous, now - start))
            previous = now
