"""The real schedule, episodes and fleet on trio's virtual clock, over modelled servers and ranks."""

import math
from contextlib import nullcontext
from functools import partial
from statistics import fmean
from typing import NamedTuple

import trio
from msgspec import Struct
from msgspec.structs import replace
from trio.testing import MockClock

from engine.config import Config, Rewards, SelfPlay
from engine.messages import Completion, Request, Weights
from engine.node.memory_plan import MemoryPlan
from engine.node.restarts import Restarts
from engine.planning.costs import Hardware, rank_costs, server_costs
from engine.planning.server import ModelServer, Tally
from engine.planning.stand_ins import ModelLearner, ModelSandbox, ModelTokenizer, simulated_kind
from engine.planning.useful import UsefulWork
from engine.planning.workload import Workload
from engine.sampling.launch import CountedSampler
from engine.sampling.sglang.fleet import Fleet, Member
from engine.schedule import Schedule
from engine.selfplay.batches import Outcome, Scorer
from engine.selfplay.buffer import Buffers
from engine.selfplay.episode import Episode, Game
from engine.selfplay.judge import Judge
from engine.selfplay.prompter import Prompter
from engine.selfplay.task import IDENTITY
from engine.support.activity import Activity
from engine.support.concurrency import background

_LEAST_WAVES = 3
_LEAST_STEPS = 6
_JITTER_SECONDS = 1e-4


class Prediction(Struct):
    """One step of a simulated run in its steady state. It takes at least each of `bounds`, in seconds."""

    placement: str
    ranks: int
    servers: int
    tensor_parallel: int
    max_lag: int
    step_seconds: float
    bounds: dict[str, float]
    useful_share: float
    learner_busy: float
    sampler_busy: float
    saturation: float
    sync_loss: float
    sampled_tokens: float
    trained_samples: int

    @property
    def limit(self) -> str:
        return max(self.bounds, key=self.bounds.__getitem__)


class _StepEnd(NamedTuple):
    """A finished step, with the running totals of seconds at its end."""

    outcome: Outcome
    time: float
    sampler_busy: float
    syncing: float


def _without_text(play: SelfPlay) -> SelfPlay:
    """The settings less all that read or change a task's text. The workload already has their effect."""
    return replace(
        play,
        style="compact",
        references=0,
        composite_rate=0,
        strip=(),
        reject=(),
        structure_limit=None,
        keep="valid",
        signatures=(),
        redraw_inputs=False,
    )


class Simulation:
    """One simulated run. `config` must have its layout set. By default, `memory` is as azr would plan it."""

    def __init__(
        self, config: Config, hardware: Hardware, workload: Workload, memory: MemoryPlan | None = None
    ) -> None:
        # Steps move in waves of max_lag + 1. One wave warms up, and one keeps the servers loaded to the end.
        self._wave = config.max_lag + 1
        self._measured = self._wave * max(_LEAST_WAVES, math.ceil(_LEAST_STEPS / self._wave))
        self._config = replace(
            config,
            steps=self._measured + 2 * self._wave,
            selfplay=_without_text(config.selfplay),
            rewards=Rewards(),
            sampler=replace(config.sampler, patience_seconds=math.inf),
        )
        self._hardware = hardware
        self._workload = workload
        memory = memory or hardware.plan_memory(config)
        self._costs = server_costs(config, hardware, memory.sampler)
        self._rank_costs = rank_costs(config, hardware, memory.rank)
        self._servers = len(config.sampler.urls or hardware.place(config).samplers)
        self._tally = Tally()
        self._ends: list[_StepEnd] = []

    @property
    def samples(self) -> int:
        """About how many it draws, which is what its own time depends on."""
        play = self._config.selfplay
        return self._config.steps * len(play.kinds) * play.batch_size * (1 + play.probes)

    def run(self) -> Prediction:
        tokens = trio.run(self._play, clock=MockClock(autojump_threshold=0))
        config = self._config
        before = self._ends[self._wave - 1]
        measured = self._ends[self._wave : self._wave + self._measured]
        after = measured[-1]
        seconds = (after.time - before.time) / self._measured
        sampler_busy = (after.sampler_busy - before.sampler_busy) / self._measured
        syncing = (after.syncing - before.syncing) / self._measured / self._servers
        sampling = self._tally.work / config.steps / self._servers
        learning = fmean(end.outcome.update.busy_seconds for end in measured)

        longest_episode = fmean(self._longest_episode(end.outcome) for end in measured)
        last_batches = learning / len(config.selfplay.kinds)  # those of that episode's kind
        publishing = self._rank_costs.snapshot + self._rank_costs.write + self._costs.sync
        chain = (longest_episode + last_batches + publishing) / self._wave
        if config.takes_turns:
            bounds = {"sampling and learning": sampling + learning, "longest episode": chain}
        else:
            bounds = {"samplers": sampling, "learner": learning, "longest episode": chain}
        useful_work = UsefulWork(config, self._hardware, known=bool(self._hardware.gpus))
        useful = fmean(useful_work.seconds(end.outcome) for end in measured)
        trained = [batch for batch in after.outcome.batches() if batch.role in config.selfplay.trained_roles]
        return Prediction(
            placement=config.placement,
            ranks=config.learner.ranks or 1,
            servers=self._servers,
            tensor_parallel=config.sampler.tensor_parallel or 1,
            max_lag=config.max_lag,
            step_seconds=seconds,
            bounds=bounds,
            useful_share=useful / seconds,
            learner_busy=learning / seconds,
            sampler_busy=sampler_busy / seconds,
            saturation=sampling / seconds,
            sync_loss=syncing / seconds,
            sampled_tokens=tokens / config.steps,
            trained_samples=sum(len(batch.rollouts) for batch in trained),
        )

    async def _play(self) -> int:
        """Plays every step, and returns the tokens sampled."""
        config = self._config
        activity = Activity(trio.current_time)
        tokenizer = ModelTokenizer(config, self._workload)
        servers = [
            ModelServer(self._costs, tokenizer.response_lengths, self._tally) for _ in range(self._servers)
        ]
        members = [_member(server) for server in servers]
        fleet = Fleet(members, config, activity, Restarts(0, activity))
        sampler = CountedSampler(fleet, activity)
        learner = ModelLearner(config, self._hardware.shape, self._rank_costs)
        judge = Judge(ModelSandbox(self._workload, config.seed))
        kinds = {name: simulated_kind(name) for name in config.selfplay.kinds}

        async def sample(request: Request) -> list[Completion]:
            # trio shuffles tasks that wake together. With no two requests at once, a plan repeats exactly.
            await trio.sleep(_JITTER_SECONDS * request.seed / 2**63)
            return await sampler.sample(request)

        async def record(outcome: Outcome) -> None:
            busy = activity.busy["sampler"].seconds()
            self._ends.append(_StepEnd(outcome, trio.current_time(), busy, self._tally.syncing))

        schedule = Schedule(
            config=config,
            kinds=kinds,
            game=Game(config.selfplay, judge, Prompter.of(config, tokenizer), sample, activity),
            scorer=Scorer(config),
            buffers=Buffers(config, dict.fromkeys(kinds, (IDENTITY,))),
            sampler=sampler,
            learner=learner,
            record=record,
        )
        tending = [partial(fleet.tend, member) for member in members]
        async with background(*(server.run for server in servers), *tending, learner.run):
            await fleet.load(Weights(0, "", {}))
            await schedule.run()
        return activity.tokens

    def _longest_episode(self, outcome: Outcome) -> float:
        episodes = [episode for played in outcome.rounds.values() for episode in played.episodes]
        return max(map(self._seconds_alone, episodes))

    def _seconds_alone(self, episode: Episode) -> float:
        """How long an episode's proposal and its longest probe would take on an idle server."""
        costs = self._costs.passes
        chain = [max(episode.solutions, key=lambda rollout: len(rollout.completion.tokens))]
        if episode.proposal:
            chain.append(episode.proposal.rollout)
        seconds = 0.0
        for rollout in chain:
            prompt = len(rollout.prompt)
            response = len(rollout.completion.tokens)
            decode_pass = costs.decode(rows=1, read=prompt + response / 2)
            seconds += prompt * costs.prefill + response * decode_pass
        return seconds


def _member(server: ModelServer) -> Member:
    return Member("simulated", open_server=lambda _: nullcontext(server))
