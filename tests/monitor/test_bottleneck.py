"""Each part in turn is made slow, on a virtual clock, and the metric must name it.

The stand-ins only take time. All counting is done by the wrappers and the client that a run uses.
"""

import math
from random import Random

import pytest
import trio

import sandbox
from engine.learning.client import LearnerClient
from engine.messages import Published, Stopped, Trained, Update, Weights
from engine.monitor.metrics import Metrics
from engine.sampling.launch import CountedSampler
from engine.schedule import Schedule
from engine.selfplay.batches import Scorer
from engine.selfplay.buffer import Buffers
from engine.selfplay.episode import Game
from engine.selfplay.judge import CountedRunner, Judge
from engine.selfplay.plugins import load_kinds
from engine.selfplay.prompter import Prompter
from engine.selfplay.seeding import first_pools
from engine.support.activity import Activity
from engine.support.concurrency import background
from tests.world import World, make_config


class SlowParts:
    """A sampler, a sandbox of two slots and the link to a learner, of which one is a hundred times slower."""

    settings = sandbox.Settings(workers=2)

    def __init__(self, config, slow):
        self.config, self.slow, self.rng = config, slow, Random(0)
        self.world = World(config, self.rng, fixed_delay=1e-6)
        self.slots = trio.Semaphore(2)
        self.to_learner, self.batches = trio.open_memory_channel(math.inf)
        self.to_engine, self.reports = trio.open_memory_channel(math.inf)
        self.send, self.receive = self.to_learner.send, self.reports.receive

    async def take_time(self, part):
        await trio.sleep(self.rng.random() * (10 if part == self.slow else 0.1))

    async def sample(self, request):
        await self.take_time("sampler")
        return await self.world.sample(request)

    async def load(self, weights):
        await self.take_time("sync")
        return await self.world.load(weights)

    async def run(self, program, arguments, **_):
        async with self.slots:
            await trio.sleep(self.rng.random() * (10 if self.slow == "sandbox" else 0.01))
        return sandbox.Result(sandbox.Status.OK, "0", 0)

    async def learn(self):
        for version in range(1, self.config.steps + 1):
            async for batch in self.batches:
                await self.take_time("learner")
                await self.to_engine.send(Trained())
                if batch.last:
                    break
            await self.to_engine.send(Published(Weights(version, "", {}), Update()))
        await self.to_engine.send(Stopped())


@pytest.mark.parametrize("max_lag", [0, 2])
@pytest.mark.parametrize("part", ["sampler", "sandbox", "learner", "sync"])
async def test_the_slow_part_is_named(autojump_clock, part, max_lag):
    config = make_config(max_lag, steps=12)
    parts, activity, named = SlowParts(config, part), Activity(trio.current_time), []
    sampler = CountedSampler(parts, activity)
    learner = LearnerClient(parts, activity.busy["learner"])
    judge = Judge(CountedRunner(parts, activity))
    kinds = load_kinds(config.selfplay)

    async def record(_):
        activity.end_step()
        [family] = [f for f in Metrics("run", config, activity).collect() if f.name == "azr_bottleneck"]
        named.extend(sample.labels["part"] for sample in family.samples if sample.value)

    schedule = Schedule(
        config=config,
        kinds=kinds,
        game=Game(config.selfplay, judge, Prompter.of(config, parts.world), sampler.sample, activity),
        scorer=Scorer(config),
        buffers=Buffers(config, first_pools(config.selfplay, kinds)),
        sampler=sampler,
        learner=learner,
        record=record,
    )
    async with background(parts.learn, learner.listen):
        await schedule.run()
    assert set(named[4:9]) == {part}
