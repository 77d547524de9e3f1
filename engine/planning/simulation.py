"""The real schedule, episodes and fleet on trio's virtual clock, over modelled servers and ranks."""

import math
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from random import Random
from statistics import fmean
from typing import Any, cast

import trio
from msgspec import Struct
from msgspec.structs import replace
from trio.testing import MockClock

from engine.config import Config, Rewards
from engine.messages import Batch, Published, Request, Update, Weights
from engine.planning.costs import Hardware, ServerCosts, Workload, copy_seconds, server_costs
from engine.planning.server import ModelServer, Tally
from engine.sampling.sglang.fleet import Fleet, Member
from engine.schedule import Schedule
from engine.selfplay.batches import Outcome
from engine.selfplay.buffer import Buffers
from engine.selfplay.episode import Episode, Game
from engine.selfplay.judge import Reason, Rejected
from engine.selfplay.prompts import Form
from engine.selfplay.task import IDENTITY, Kind, Task
from engine.support.activity import Activity
from engine.support.concurrency import background

_SANDBOX_SECONDS = 0.02
_BATCH_STRIDE = 1 << 24  # A prompt is a range of ids, which tell the batch that it belongs to.


class Prediction(Struct):
    """Of the steady state, for one step. A step takes at least each of `bounds`, in seconds."""

    ranks: int
    servers: int
    tensor_parallel: int
    max_lag: int
    step_seconds: float
    bounds: dict[str, float]
    learner_busy: float
    sampler_busy: float
    saturation: float
    sync_loss: float
    sampled_tokens: float
    trained_samples: int

    @property
    def limit(self) -> str:
        return max(self.bounds, key=self.bounds.__getitem__)


class Simulation:
    """It also plays the tokenizer and the learner. `config` must have its ranks and servers set."""

    def __init__(
        self,
        config: Config,
        hardware: Hardware,
        workload: Workload,
        costs: ServerCosts | None = None,
        schedule: type[Schedule] = Schedule,
        cycles: int = 3,
    ) -> None:
        # Steps move in waves of max_lag + 1. One wave warms up, and one keeps the servers loaded to the end.
        self._wave = config.max_lag + 1
        self._measured = self._wave * max(cycles, math.ceil(2 * cycles / self._wave))
        play = replace(config.selfplay, style="compact", references=0, composite_rate=0, strip=())
        self._config = replace(
            config, steps=self._measured + 2 * self._wave, selfplay=play, rewards=Rewards()
        )
        self._hardware = hardware
        self._workload = workload
        self._schedule = schedule
        self._costs = costs or server_costs(config, hardware)
        self._batches = [f"{kind}/{role}" for kind in play.kinds for role in ("propose", "solve")]
        self._rng = Random(config.seed)
        self._tally = Tally()
        self._marks: list[tuple[float, ...]] = []
        self._outcomes: list[Outcome] = []

    def run(self) -> Prediction:
        trio.run(self._main, clock=MockClock(autojump_threshold=0))
        config = self._config
        costs = self._costs
        span = slice(self._wave, self._wave + self._measured)
        first = self._marks[span.start - 1]
        last = self._marks[span.stop - 1]
        seconds, sampler, syncing = ((b - a) / self._measured for a, b in zip(first, last, strict=True))
        servers = config.sampler.servers or 1
        batches = len(config.selfplay.kinds) * 2
        work = self._tally.work / config.steps / servers
        learner = fmean(outcome.update.busy_seconds for outcome in self._outcomes[span])
        chain = fmean(
            max(self._alone(episode) for played in outcome.rounds.values() for episode in played.episodes)
            for outcome in self._outcomes[span]
        )
        tail = 2 * learner / batches + copy_seconds(self._hardware.shape, config) + costs.sync
        trained = [b for b in self._outcomes[0].batches() if b.role in config.selfplay.trained_roles]
        return Prediction(
            ranks=config.learner.ranks or 1,
            servers=servers,
            tensor_parallel=config.sampler.tensor_parallel or 1,
            max_lag=config.max_lag,
            step_seconds=seconds,
            bounds={"samplers": work, "learner": learner, "longest episode": (chain + tail) / self._wave},
            learner_busy=learner / seconds,
            sampler_busy=sampler / seconds,
            saturation=work / seconds,
            sync_loss=syncing / servers / seconds,
            sampled_tokens=self._activity.tokens / config.steps,
            trained_samples=sum(len(batch.rollouts) for batch in trained),
        )

    async def encode(self, batch: str, _: None) -> range:
        start = self._batches.index(batch) * _BATCH_STRIDE
        return range(
            start, start + min(self._workload.prompt(batch), self._config.selfplay.max_prompt_tokens)
        )

    def decode(self, _: object) -> str:
        return ""

    async def send(self, batch: Batch) -> None:
        await self._inbox.send(batch)

    async def _main(self) -> None:
        config = self._config
        stand_in = cast(Any, self)
        self._activity = activity = Activity(config.steps, trio.current_time)
        self._inbox, inbox = trio.open_memory_channel[Batch](math.inf)
        published, self.versions = trio.open_memory_channel[Published](math.inf)
        servers = [
            ModelServer(self._costs, self._lengths, self._tally) for _ in range(config.sampler.servers or 1)
        ]
        members = [
            Member("simulated", cast(Any, lambda _, server=server: nullcontext(server))) for server in servers
        ]
        fleet = Fleet(members, math.inf, lambda *_: None, lambda: None)

        async def record(outcome: Outcome) -> None:
            self._outcomes.append(outcome)
            self._marks.append((trio.current_time(), activity.busy["sampler"].seconds(), self._tally.syncing))

        kinds = {name: self._kind(name) for name in config.selfplay.kinds}
        game = Game(config.selfplay, stand_in, stand_in, partial(activity.sample, fleet), ())
        buffers = Buffers(config, dict.fromkeys(kinds, (IDENTITY,)))
        tasks: list[Any] = [
            *(server.run for server in servers),
            *(partial(fleet.tend, member) for member in members),
        ]
        async with background(*tasks, partial(self._learn, inbox, published)):
            await fleet.load(Weights(0, "", {}))
            await self._schedule(config, kinds, game, buffers, fleet, self, record, activity).run()

    async def _learn(
        self, inbox: trio.MemoryReceiveChannel[Batch], published: trio.MemorySendChannel[Published]
    ) -> None:
        shape = self._hardware.shape
        rate = self._hardware.learner_flops * (self._config.learner.ranks or 1)
        for version in range(1, self._config.steps + 1):
            update = Update()
            last = False
            while not last:
                batch = await inbox.receive()
                groups = defaultdict(list)
                for sample in batch.samples:
                    groups[id(sample.prompt), len(sample.prompt)].append(len(sample.tokens))
                seconds = (
                    sum(
                        shape.training_flops(prompt, lengths, self._config.learner.lora_rank)
                        for (_, prompt), lengths in groups.items()
                    )
                    / rate
                )
                update.busy_seconds = update.busy_seconds + seconds
                last = batch.last
                await trio.sleep(seconds)
            await trio.sleep(copy_seconds(shape, self._config))
            await published.send(Published(Weights(version, "", {}), update))
        published.close()

    def _kind(self, name: str) -> Kind:
        async def run(*_: object) -> tuple[str, ...]:
            await trio.sleep(_SANDBOX_SECONDS)
            if self._rng.random() >= self._workload.valid.get(name, 1):
                raise Rejected(Reason.ERROR)
            return IDENTITY.outputs

        async def grade(*_: object) -> bool:
            return True

        propose: Form[Task] = Form(f"{name}/propose", lambda *_: IDENTITY, ("\n",))
        solve: Form[str] = Form(f"{name}/solve", lambda *_: None, ("\n",))
        return Kind(name=name, propose={"compact": propose}, solve={"compact": solve}, grade=grade, run=run)

    def _lengths(self, request: Request) -> list[int]:
        batch = self._batches[request.prompt[0] // _BATCH_STRIDE]
        rng = Random(request.seed)
        return [min(self._workload.response(batch, rng), request.max_tokens) for _ in range(request.n)]

    def _alone(self, episode: Episode) -> float:
        """The seconds that an episode's proposal and its longest probe would take on an idle server."""
        costs = self._costs
        longest = max(episode.solutions, key=lambda rollout: len(rollout.completion.tokens))
        chain = [longest, episode.proposal.rollout] if episode.proposal else [longest]
        sizes = [(len(rollout.prompt), len(rollout.completion.tokens)) for rollout in chain]
        return sum(
            p * costs.prefill + n * (costs.fixed + costs.row + (p + n / 2) * costs.cached) for p, n in sizes
        )
