"""When things happen. Three loops run side by side, and nothing else in a run waits on a version.

    admit    waits for the samplers to serve version s - max_lag, then starts step s's episodes
    feed     waits for a batch of the learner's step to fill, then hands it over
    publish  waits for the learner's next version, then loads it into the samplers

In turns, `feed` also pauses the samplers until the learner has no batch left. A turn waits for nothing but
the learner, so it always ends.

Lag is bounded because a sampler's version never falls: step s's tokens are all of version s - max_lag or
later, and it trains version s. Nothing deadlocks because step s waits only on steps before it.
"""

from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Protocol

import trio

from engine.config import Config
from engine.errors import AzrError
from engine.messages import Batch, Published, Update, Weights
from engine.sampling import Sampler
from engine.sampling.agreement import require_agreement
from engine.selfplay.batches import Outcome, Round, Scored, Scorer
from engine.selfplay.buffer import Buffers, Pools, rng_for
from engine.selfplay.episode import Episode, Game
from engine.selfplay.task import Kind
from engine.support import log
from engine.support.activity import Busy
from engine.support.concurrency import RisingValue, each, on_failure, until


class Learner(Protocol):
    """What the schedule asks of the learner's client, and of the planner's model of it."""

    @property
    def versions(self) -> AsyncIterable[Published]:
        """Each version that a step leads to. They end once the learner has stopped."""

    async def send(self, batch: Batch) -> None: ...

    async def catch_up(self) -> None:
        """Waits until it has finished every batch that it was sent, and has left its devices idle."""


@dataclass
class _OpenStep:
    """A step whose episodes have started, and whose version is not yet published."""

    rounds: dict[str, Round] = field(default_factory=dict)
    batches: list[Scored] = field(default_factory=list)  # those to train on, in the order that they filled
    changes: RisingValue = field(default_factory=RisingValue)  # to either

    def announce(self) -> None:
        self.changes.rise(self.changes.value + 1)


def _raise(error: BaseException) -> None:
    raise error


@dataclass(kw_only=True)
class Schedule:
    """Runs the steps from `first` on, given the buffers before it and samplers that serve its version.

    Once `stop` is set, episodes are cancelled, and what the learner has already finished is only recorded.
    An error in playing, feeding or loading goes to `fail`, which must either set `stop` or raise.
    """

    config: Config
    kinds: Mapping[str, Kind]
    game: Game
    scorer: Scorer
    buffers: Buffers
    sampler: Sampler
    learner: Learner
    record: Callable[[Outcome], Awaitable[None]]  # The samplers stay on a step's version until it returns.
    first: int = 0
    stop: trio.Event = field(default_factory=trio.Event)
    fail: Callable[[BaseException], None] = _raise

    def __post_init__(self) -> None:
        self._batch_count = len(self.kinds) * len(self.config.selfplay.trained_roles)  # in a step
        self._loading = RisingValue(self.first)
        self._served = RisingValue(self.first)
        self._turns = Busy(trio.current_time)
        self._committed = {name: RisingValue(self.first) for name in self.kinds}  # how many steps
        self._open: dict[int, _OpenStep] = defaultdict(_OpenStep)

    async def run(self) -> None:
        async with trio.open_nursery() as publishing:
            publishing.start_soon(self._publish)
            async with self._until_stopped(), trio.open_nursery() as nursery:
                nursery.start_soon(self._admit, nursery)
                nursery.start_soon(self._feed)

    @asynccontextmanager
    async def _until_stopped(self) -> AsyncIterator[None]:
        with on_failure(self.fail):
            async with until(self.stop):
                yield

    async def _admit(self, nursery: trio.Nursery) -> None:
        for step in range(self.first, self.config.steps):
            await self._served.reach(step - self.config.max_lag)
            pools = self.buffers.take_pools(step)
            for kind in self.kinds.values():
                nursery.start_soon(self._round, kind, pools, step)

    async def _round(self, kind: Kind, pools: Pools, step: int) -> None:
        """Plays one kind's episodes of a step, and scores them into its two batches."""
        play = self.config.selfplay
        state = self._open[step]
        episodes = await each(partial(self._episode, kind, pools, step), range(play.batch_size))
        with self.game.activity.scoring:
            solver = await self.scorer.solver(kind, episodes)
        self._offer(state, solver)

        # Whether a task is new depends on all that precede it, so commits go in (step, episode) order.
        await self._committed[kind.name].reach(step)
        new = self.buffers.commit(step, kind.name, [episode.offer() for episode in episodes])
        size = self.buffers.size(kind.name)
        self._committed[kind.name].rise(step + 1)

        proposer = None
        if play.propose:
            with self.game.activity.scoring:
                proposer = await self.scorer.proposer(kind, episodes, new, pools[kind.name])
            self._offer(state, proposer)
        state.rounds[kind.name] = Round(episodes, new, proposer, solver, buffer_size=size)
        state.announce()

    async def _episode(self, kind: Kind, pools: Pools, step: int, index: int) -> Episode:
        rng = rng_for(self.config.seed, step, kind.name, index)
        with log.within(step=step, kind=kind.name, episode=index):
            episode = await self.game.play(kind, pools, step, rng)
        self.game.activity.finished[step, kind.name] += 1
        return episode

    def _offer(self, state: _OpenStep, batch: Scored) -> None:
        """Puts a batch in line for the learner, if its role is trained."""
        if batch.role in self.config.selfplay.trained_roles:
            state.batches.append(batch)
            state.announce()

    async def _feed(self) -> None:
        for step in range(self.first, self.config.steps):
            if self.config.takes_turns:
                await self._loading.reach(step)  # See `_time_the_load`.
            fed = 0
            while fed < self._batch_count:
                await self._until_ready(step, fed)
                async with self._learners_turn():
                    while fed < self._batch_count and self._is_ready(step, fed):
                        await self._hand_over(step, fed)
                        fed += 1

    def _is_ready(self, step: int, index: int) -> bool:
        """Whether the step's batch of this index has filled, and has all that its advantages depend on."""
        state = self._open[step]
        needs_whole_step = index + 1 == self._batch_count or self.config.selfplay.baseline == "global"
        if needs_whole_step and len(state.rounds) < len(self.kinds):
            return False
        return index < len(state.batches)

    async def _until_ready(self, step: int, index: int) -> None:
        changes = self._open[step].changes
        while not self._is_ready(step, index):
            await changes.reach(changes.value + 1)

    @asynccontextmanager
    async def _learners_turn(self) -> AsyncIterator[None]:
        """In turns, keeps the samplers paused. In a split the learner has devices of its own."""
        if not self.config.takes_turns:
            yield
            return
        async with self.sampler.paused():
            with self._turns:
                yield

    async def _hand_over(self, step: int, index: int) -> None:
        state = self._open[step]
        last = index + 1 == self._batch_count
        scored = state.batches[index]
        self._require_lag(scored, step)
        peers = [batch for batch in state.batches if batch is not scored]
        await self.learner.send(scored.for_learner(self.config.selfplay, peers, last))
        if self.config.takes_turns:
            await self.learner.catch_up()

    def _require_lag(self, batch: Scored, step: int) -> None:
        lag = batch.lag(step)
        if not 0 <= lag <= self.config.max_lag:
            raise AzrError(
                f"A sampler served version {step - lag} to step {step}, which max_lag rules out. "
                "Is another program changing its weights?"
            )

    async def _publish(self) -> None:
        previous = trio.current_time()
        async for published in self.learner.versions:
            weights = published.weights
            step = weights.version - 1
            state = self._open.pop(step)
            fresh_mismatch = _on_policy_mismatch(step, state.batches, published.update)
            require_agreement(self.config, step, fresh_mismatch)
            if weights.check:  # After a stop no sampler sees a version, so one that gives NaN is caught here.
                require_agreement(
                    self.config, weights.version, weights.check.mismatch(weights.check.logprobs)
                )
            async with until(self.stop):
                await self._time_the_load(weights.version)
            start = self._samplers_time()
            async with self._until_stopped():
                if not self.stop.is_set():  # The version before may have been left half loaded.
                    fresh_mismatch = max(fresh_mismatch, await self._serve(weights))
            now = trio.current_time()
            for name in self.kinds:
                del self.game.activity.finished[step, name]
            outcome = Outcome(
                step=step,
                rounds={name: state.rounds[name] for name in self.kinds},
                update=published.update,
                weights=weights,
                seconds=now - previous,
                sync_seconds=self._samplers_time() - start,
                fresh_mismatch=fresh_mismatch,
            )
            await self.record(outcome)
            previous = now

    async def _time_the_load(self, version: int) -> None:
        """Makes the load of a version coincide with the learner's first turn on it, where that pays.

        SGLang decodes nothing while it loads whole weights, so that turn is free. With a lag of 2 or more the
        samplers have other steps to work on while the load waits for it.
        """
        config = self.config
        stops_decoding = config.sampler.backend == "sglang" and not config.learner.lora_rank
        if config.takes_turns and stops_decoding and config.max_lag >= 2 and version < config.steps:
            await self._until_ready(version, 0)
        self._loading.rise(version)

    def _samplers_time(self) -> float:
        """A clock that stands still during the learner's turns."""
        return trio.current_time() - self._turns.seconds()

    async def _serve(self, weights: Weights) -> float:
        """Loads a version into the samplers, and returns their mismatch on its check text."""
        mismatch = await self.sampler.load(weights)
        require_agreement(self.config, weights.version, mismatch)
        self._served.rise(weights.version)
        return mismatch


def _on_policy_mismatch(step: int, batches: Sequence[Scored], update: Update) -> float:
    """The step's mismatch if it trained on its own version's tokens alone, and else 0."""
    if any(batch.lag(step) for batch in batches):
        return 0.0
    return fmean([batch.mismatch for batch in update.stats.values()] or [0])
