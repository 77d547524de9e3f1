"""Each part in turn is made slow, on a virtual clock, and the metric must name it."""

from random import Random

import pytest
import trio

from engine.monitor.metrics import Metrics
from tests.world import World, make_config


class Metered(World):
    """Counts work as a run does, with a sandbox of two slots."""

    slow = ""

    async def pause(self, part=None):
        await trio.sleep(self.delays.random() * (100 if part == self.slow else 1) / 10)

    async def sample(self, request):
        with self.activity.busy["sampler"]:
            await self.pause("sampler")
            return await super().sample(request)

    async def outputs(self, program, inputs):
        self.activity.busy["sandbox"].capacity = 2
        with self.activity.busy["sandbox"]:
            async with self.slots:
                await self.pause("sandbox")
        return await super().outputs(program, inputs)

    async def send(self, batch):
        self.activity.busy["learner"].add(1)
        await super().send(batch)

    async def train(self):
        await self.pause("learner")
        self.activity.busy["learner"].add(-1)

    async def load(self, weights):
        await self.pause("sync")
        return await super().load(weights)

    async def record(self, outcome):
        self.activity.end_step()
        families = Metrics(self.config, [], [], self.activity, {}, []).collect()
        [family] = [family for family in families if family.name == "azr_bottleneck"]
        self.outcomes += [sample.labels["part"] for sample in family.samples if sample.value]


@pytest.mark.parametrize("max_lag", [0, 2])
@pytest.mark.parametrize("part", ["sampler", "sandbox", "learner", "sync"])
def test_the_slow_part_is_named(part, max_lag):
    world = Metered(make_config(max_lag, steps=12), Random(0))
    world.slow, world.slots = part, trio.Semaphore(2)
    assert set(world.run().outcomes[4:9]) == {part}
