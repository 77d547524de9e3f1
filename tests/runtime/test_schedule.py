"""The real schedule and algorithm on a virtual clock, with stand-ins that take random times."""

import re
from dataclasses import dataclass, field
from random import Random

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from engine.config import Config, Rewards, SelfPlay
from engine.errors import AzrError
from engine.messages import Completion, Update, Weights
from engine.monitor.progress import Progress
from engine.runtime.schedule import Schedule
from engine.selfplay.episode import Game
from engine.selfplay.judge import Reason, Rejected
from engine.selfplay.seeding import seed_buffers


@dataclass
class World:
    """Sampler, judge, tokenizer and learner. What they say depends on the request, and when on `delays`."""

    config: Config
    delays: Random
    valid: float = 0.6
    skipping: bool = False
    fixed_delay: float | None = None
    version: int = 0
    trained: int = 0
    requests: list = field(default_factory=list)  # (request, version served, steps trained) at its start
    batches: list = field(default_factory=list)  # (step, batch, episodes open) on arrival
    outcomes: list = field(default_factory=list)

    async def pause(self):
        await trio.sleep(self.fixed_delay or self.delays.choice([0, 1, 1, 30]) * self.delays.random())

    async def encode(self, text, opening):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()

    async def sample(self, request):
        self.requests.append((request, self.version, self.trained))
        first = self.version
        await self.pause()
        rng, prompt = Random(request.seed), self.decode(request.prompt)

        def reply():
            if prompt.endswith("print(f("):
                return f"{rng.randrange(3)}))\nprint(f(1))\n"
            if "assert" not in prompt:
                flaw = "" if rng.random() < self.valid else "!"
                return f"x): return {flaw}{rng.randrange(12)}\nprint(f(0))"
            return rng.choice(["", "0)", "1)", "x): return 0", "0"]) + "\n"

        texts = [list(reply().encode()) for _ in range(request.n)]
        return [Completion(t, [-1.0] * len(t), [first] + [self.version] * (len(t) - 1), False) for t in texts]

    async def load(self, weights):
        await self.pause()
        assert weights.version == self.version + 1
        self.version = weights.version

    async def outputs(self, program, inputs):
        await self.pause()
        if "!" in program or not self.valid:
            raise Rejected(Reason.FORMAT)
        return ("0",) * len(inputs)

    def is_data(self, program, arguments):
        return True

    def matches(self, answer, output):
        return answer == output

    async def reproduces(self, program, inputs, outputs):
        await self.pause()
        return "1" not in inputs

    async def send(self, batch):
        await self.inbox.send(batch)

    async def receive(self):
        return await self.versions.receive()

    async def learn(self, inbox, versions):
        async for batch in inbox:
            self.batches.append((self.trained, batch, self.progress.episodes_open))
            await self.pause()
            if batch.last:
                self.trained += 1
                await versions.send(
                    (Weights(self.trained, "", {}), Update(grad_norm=None if self.skipping else 1))
                )

    async def record(self, outcome):
        await self.pause()
        self.outcomes.append(outcome)

    async def main(self):
        self.progress = Progress(self.config.steps)
        self.inbox, inbox = trio.open_memory_channel(1000)
        versions, self.versions = trio.open_memory_channel(1000)
        game = Game(self.config.selfplay, self, self, self.sample, ())
        with trio.fail_after(1e6):  # a deadlock jumps straight here
            buffers = await seed_buffers(game, self.config.seed)
            self.seeds = {task.program for buffer in buffers.values() for task in buffer.tasks}
            start = trio.current_time()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.learn, inbox, versions)
                await Schedule(self.config, game, buffers, self, self, self.record, self.progress).run()
                self.seconds = trio.current_time() - start
                nursery.cancel_scope.cancel()

    def run(self):
        trio.run(self.main, clock=MockClock(autojump_threshold=0))
        return self


def make_config(max_lag, steps=7, seed=0, **play):
    play = {"batch_size": 3, "probes": 3, "references": 2, "induction_inputs": 2, "seed_rounds": 1} | play
    selfplay = SelfPlay(style="compact", **play)
    return Config("none", steps, seed, max_lag, selfplay=selfplay, rewards=Rewards(repeated=-0.75))


def configs(max_lag):
    return st.builds(
        make_config,
        st.just(max_lag),
        steps=st.integers(1, 8),
        seed=st.integers(0, 99),
        batch_size=st.integers(2, 4),
        solver_samples=st.integers(1, 3),
        buffer_size=st.sampled_from([2, 100]),
        start=st.sampled_from(["identity", "empty"]),
    )


@pytest.mark.parametrize("max_lag", range(5))
@pytest.mark.parametrize(("valid", "skipping"), [(0.6, False), (0.0, False), (0.6, True)])
@settings(max_examples=12)
@given(data=st.data(), delays=st.integers())
def test_invariants_hold_under_any_timing(max_lag, valid, skipping, data, delays):
    config = data.draw(configs(max_lag))
    play, world = config.selfplay, World(config, Random(delays), valid, skipping).run()

    # Every step is trained and published, on six full batches, and only the sixth ends it.
    assert [outcome.step for outcome in world.outcomes] == list(range(config.steps))
    assert world.version == config.steps
    for step in range(config.steps):
        batches = [batch for trained, batch, _ in world.batches if trained == step]
        assert [batch.last for batch in batches] == [False] * 5 + [True]
        assert {batch.name: len(batch.samples) for batch in batches} == {
            f"{kind}/{role}": play.batch_size * samples
            for kind in play.kinds
            for role, samples in (("propose", 1), ("solve", play.solver_samples))
        }

    # No request precedes its version, none is wasted, and open work is bounded.
    requests = [entry for entry in world.requests if entry[0].step >= 0]
    assert all(trained <= request.step <= version + max_lag for request, version, trained in requests)
    assert len(requests) == 2 * 3 * play.batch_size * config.steps
    assert max(episodes for _, _, episodes in world.batches) <= (max_lag + 1) * 3 * play.batch_size

    known = {-1: world.seeds | {"def f(x):\n    return x"}}
    for outcome in world.outcomes:
        step, programs = outcome.step, set()
        for played in outcome.rounds.values():
            for rollout in played.proposer.rollouts + played.solver.rollouts:
                assert all(step - max_lag <= version <= step for version in rollout.completion.versions)
            # References and fallback tasks are from steps committed max_lag + 1 ago.
            drawable = known[max(-1, step - max_lag - 1)]
            for episode in played.episodes:
                prompt = world.decode(episode.proposal.rollout.prompt)
                assert set(re.findall(r"def f\(x\): return \d+", prompt)) <= drawable
                assert episode.proposal.task or episode.attempted.program in drawable
                programs.add(episode.attempted.program)
            assert played.buffer_size <= play.buffer_size
        known[step] = known[step - 1] | programs


@pytest.mark.parametrize("max_lag", range(5))
@settings(max_examples=10)
@given(data=st.data(), delays=st.tuples(st.integers(), st.integers()))
def test_batches_do_not_depend_on_who_finishes_first(max_lag, data, delays):
    config = data.draw(configs(max_lag))
    first, second = (
        {(step, batch.name): batch.samples for step, batch, _ in World(config, Random(seed)).run().batches}
        for seed in (delays[0], f"other {delays[1]}")
    )
    assert first == second


def test_the_learner_starts_on_a_batch_while_episodes_of_its_step_are_open():
    world = World(make_config(max_lag=0), Random(0)).run()
    assert any(episodes > 0 for _, _, episodes in world.batches)


def test_with_lag_the_learner_never_waits_for_a_faster_sampler():
    on_policy, lagged = (World(make_config(lag, steps=20), Random(0), fixed_delay=1).run() for lag in (0, 2))
    learner = 20 * 6
    assert lagged.seconds <= learner + 7 < 1.4 * learner < on_policy.seconds


def test_a_sampler_that_serves_an_old_version_stops_the_run():
    class Stuck(World):
        async def load(self, weights):
            pass

    with pytest.RaisesGroup(pytest.RaisesExc(AzrError, match="version 0 to step 2"), flatten_subgroups=True):
        Stuck(make_config(max_lag=1), Random(0)).run()


async def test_a_stall_is_reported_with_what_the_run_waits_for(autojump_clock):
    with pytest.raises(AzrError, match="waiting for the sampler"):
        await Progress(1, "training", episodes_started=1).watch(60)
    assert trio.current_time() == pytest.approx(60)
