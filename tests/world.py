"""The real schedule and algorithm on a virtual clock, with stand-ins that take random times."""

import math
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from random import Random

import trio
from trio.testing import MockClock

import sandbox
from engine.config import Config, Rewards, SamplerSettings, SelfPlay
from engine.messages import Completion, Published, Update, Weights
from engine.schedule import Schedule
from engine.selfplay.batches import Scorer
from engine.selfplay.buffer import Buffers
from engine.selfplay.episode import Game
from engine.selfplay.plugins import load_kinds
from engine.selfplay.prompter import Prompter
from engine.selfplay.reasons import Reason, Rejected
from engine.selfplay.seeding import seed_buffers
from engine.support.activity import Activity
from engine.support.concurrency import RisingValue, StoppableClock, background


@dataclass
class World:
    """Sampler, judge, tokenizer and learner. What they say depends on the request, and when on `delays`."""

    config: Config
    delays: Random
    valid: float = 0.6
    fixed_delay: float | None = None
    seed_entries: list = field(default_factory=list)
    stats: dict = field(default_factory=dict)
    check_mismatch: float = 0.0
    chat: bool = False
    version: int = 0
    trained: int = 0
    requests: list = field(default_factory=list)  # (request, version served, steps trained) at its start
    batches: list = field(default_factory=list)  # (step, batch, episodes open) on arrival
    outcomes: list = field(default_factory=list)
    stop_at: float | None = None
    is_paused: bool = False
    sent: int = 0
    samplers_clock: StoppableClock = field(default_factory=StoppableClock)
    paused_while_learning: set = field(default_factory=set)
    idle_pause_seconds: float = 0.0

    def delay(self):
        return self.fixed_delay or self.delays.choice([0, 1, 1, 30]) * self.delays.random()

    async def pause(self):
        await trio.sleep(self.delay())

    @asynccontextmanager
    async def paused(self):
        await self.pause()
        self.is_paused = True
        self.idle_pause_seconds -= trio.current_time() - self.learner_busy.seconds()
        try:
            with self.samplers_clock.stopped():
                yield
        finally:
            self.is_paused = False
            self.idle_pause_seconds += trio.current_time() - self.learner_busy.seconds()

    async def catch_up(self):
        await self.finished.reach(self.sent)

    async def encode(self, text):
        return list(text.encode())

    async def decode_all(self, samples):
        return list(map(self.decode, samples))

    def decode(self, ids):
        return bytes(ids).decode()

    def spell_out(self, prompts):
        return list(map(self.decode, prompts))

    async def sample(self, request):
        self.requests.append((request, self.version, self.trained))
        first = self.version
        await self.samplers_clock.sleep(self.delay())
        rng, prompt = Random(request.seed), self.decode(request.prompt)

        def reply():
            if prompt.endswith("print(f"):
                return f"({rng.randrange(3)}))\nprint(f(1))\n"
            if "assert" not in prompt:
                flaw = "" if rng.random() < self.valid else "!"
                return f"x): return {flaw}{rng.randrange(12)}\nprint(f(0))"
            return rng.choice(["", "0)", "1)", "x): return 0", "0"]) + "\n"

        texts = [list(reply().encode()) for _ in range(request.n)]
        return [Completion(t, [-1.0] * len(t), [first] + [self.version] * (len(t) - 1), False) for t in texts]

    async def load(self, weights):
        await self.samplers_clock.sleep(self.delay())
        assert weights.version == self.version + 1
        self.version = weights.version
        return self.check_mismatch

    async def outputs(self, program, inputs):
        await self.pause()
        if "!" in program or not self.valid:
            raise Rejected(Reason.FORMAT)
        return ("0",) * len(inputs)

    async def run_once(self, program, arguments):
        return sandbox.Result(sandbox.Status.OK, "1")  # on another input, to see if the program heeds it

    def plain_values(self, program, arguments):
        return [arguments]

    def is_data(self, program, arguments):
        return True

    def matches(self, answer, output):
        return answer == output

    async def reproduces(self, program, inputs, outputs):
        await self.pause()
        return "1" not in inputs

    async def send(self, batch):
        self.sent += 1
        await self.inbox.send(batch)

    async def learn(self, inbox, versions):
        async for batch in inbox:
            self.batches.append((self.trained, batch, self.activity.episodes_open))
            self.paused_while_learning.add(self.is_paused)
            with self.learner_busy:
                await self.pause()
            self.paused_while_learning.add(self.is_paused)
            self.finished.rise(self.finished.value + 1)
            if batch.last:
                self.trained += 1
                update = Update(grad_norm=1, stats=self.stats_of(self.trained - 1))
                await versions.send(Published(Weights(self.trained, "", {}), update))
            if self.trained == self.config.steps:
                versions.close()

    def stats_of(self, step):
        return self.stats

    async def record(self, outcome):
        await self.pause()
        self.outcomes.append(outcome)

    async def main(self):
        config = self.config
        self.activity = Activity(trio.current_time)
        self.learner_busy = self.activity.busy["learner"]
        self.finished = RisingValue()
        self.inbox, inbox = trio.open_memory_channel(1000)
        versions, self.versions = trio.open_memory_channel(1000)
        game = Game(config.selfplay, self, Prompter.of(config, self), self.sample, self.activity)
        kinds = load_kinds(config.selfplay)
        with trio.fail_after(1e6):  # a deadlock jumps straight here
            self.seeded = await seed_buffers(game, kinds, config.seed, self.seed_entries)
            self.buffers = Buffers(config, self.seeded.pools)
            self.seeds = {task.program for tasks in self.seeded.pools.values() for task in tasks}
            schedule = Schedule(
                config=config,
                kinds=kinds,
                game=game,
                scorer=Scorer(config),
                buffers=self.buffers,
                sampler=self,
                learner=self,
                record=self.record,
            )

            async def stop():
                await trio.sleep(math.inf if self.stop_at is None else self.stop_at)
                schedule.stop.set()
                await self.catch_up()
                await self.pause()
                versions.close()

            start = trio.current_time()
            async with background(lambda: self.learn(inbox, versions), stop):
                await schedule.run()
            self.seconds = trio.current_time() - start

    def run(self):
        trio.run(self.main, clock=MockClock(autojump_threshold=0))
        return self


def make_config(max_lag, steps=7, seed=0, placement="split", backend="builtin", **play):
    play = {"batch_size": 3, "probes": 3, "references": 2, "induction_inputs": 2, "seed_rounds": 1} | play
    selfplay = SelfPlay(style="compact", **play)
    tables = {"selfplay": selfplay, "rewards": Rewards(repeated=-0.75), "sampler": SamplerSettings(backend)}
    return Config("none", steps, seed, max_lag, placement=placement, **tables)
