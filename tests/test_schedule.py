"""The scheduling invariants, under any timing."""

import re
from math import nan
from random import Random
from unittest.mock import patch

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from engine.errors import AzrError
from engine.messages import BatchStats
from engine.selfplay.buffer import Buffers
from engine.selfplay.oversight import Screen
from engine.store.rows import rows_of
from engine.store.run_dir import lock_run
from engine.support.activity import Activity
from tests.world import World, make_config

PLACEMENTS = ("split", "turns")


def configs(max_lag, placement="split"):
    return st.builds(
        make_config,
        st.just(max_lag),
        placement=st.just(placement),
        backend=st.sampled_from(["sglang", "builtin"]),
        baseline=st.sampled_from(["batch", "global"]),
        steps=st.integers(1, 8),
        seed=st.integers(0, 99),
        batch_size=st.integers(2, 4),
        solver_samples=st.integers(1, 3),
        buffer_size=st.sampled_from([2, 100]),
        start=st.sampled_from(["identity", "empty"]),
    )


@pytest.mark.parametrize("max_lag", range(5))
@pytest.mark.parametrize("valid", [0.6, 0.0])
@pytest.mark.parametrize("placement", PLACEMENTS)
@settings(max_examples=7)
@given(data=st.data(), delays=st.integers())
def test_invariants_hold_under_any_timing(placement, max_lag, valid, data, delays):
    config = data.draw(configs(max_lag, placement))
    play, world = config.selfplay, World(config, Random(delays), valid).run()

    # In turns the samplers are paused whenever the learner works, and for no longer.
    assert world.paused_while_learning == {placement == "turns"}
    assert world.idle_pause_seconds == pytest.approx(0, abs=1e-6)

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
@settings(max_examples=7)
@given(data=st.data(), delays=st.integers())
def test_batches_depend_neither_on_who_finishes_first_nor_on_the_placement(max_lag, data, delays):
    config = data.draw(configs(max_lag))

    def batches(placement, timing):
        world = World(replace(config, placement=placement), Random(f"{delays} {timing}")).run()
        return {(step, batch.name): batch.samples for step, batch, _ in world.batches}

    assert batches("split", 0) == batches("split", 1) == batches("turns", 2)


@settings(max_examples=25)
@given(data=st.data(), max_lag=st.integers(0, 3), stop_at=st.floats(0, 400))
def test_a_stop_at_any_point_of_a_turn_records_every_finished_step(data, max_lag, stop_at):
    world = World(data.draw(configs(max_lag, "turns")), Random(stop_at), stop_at=stop_at).run()
    assert [outcome.step for outcome in world.outcomes] == list(range(world.trained))
    assert not world.is_paused


@pytest.mark.parametrize(("backend", "overlaps"), [("sglang", True), ("builtin", False)])
def test_whole_weights_go_to_sglang_when_the_learner_has_a_batch_to_train_on(backend, overlaps):
    waits = []

    class Timed(World):
        async def sample(self, request):
            await self.samplers_clock.sleep(100)  # So the learner has to wait for batches.
            return await super().sample(request)

        async def load(self, weights):
            asked = trio.current_time()
            waits.append((weights.version, asked))
            return await super().load(weights)

        async def send(self, batch):
            turns.setdefault(self.trained, self.pause_asked)
            await super().send(batch)

        def paused(self):
            self.pause_asked = trio.current_time()
            return super().paused()

    turns = {}
    Timed(make_config(2, steps=12, placement="turns", backend=backend), Random(0), fixed_delay=1).run()
    assert all(turns[version] == asked for version, asked in waits[:-1]) == overlaps


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_learner_starts_on_a_batch_while_episodes_of_its_step_are_open(placement):
    world = World(make_config(max_lag=0, placement=placement), Random(0)).run()
    assert any(episodes > 0 for _, _, episodes in world.batches)


def test_with_lag_the_learner_never_waits_for_a_faster_sampler():
    on_policy, lagged = (World(make_config(lag, steps=20), Random(0), fixed_delay=1).run() for lag in (0, 2))
    learner = 20 * 6
    assert lagged.seconds <= learner + 7 < 1.4 * learner < on_policy.seconds


def test_a_sampler_that_serves_an_old_version_stops_the_run():
    class Stuck(World):
        async def load(self, weights):
            return 0.0

    with pytest.RaisesGroup(pytest.RaisesExc(AzrError, match="version 0 to step 2"), flatten_subgroups=True):
        Stuck(make_config(max_lag=1), Random(0)).run()


def test_a_mismatch_on_tokens_of_the_learners_own_version_stops_the_run():
    world = World(make_config(max_lag=1), Random(0), stats={"deduction/solve": BatchStats(0, 0, 0, 2.5, 0)})
    with pytest.RaisesGroup(pytest.RaisesExc(AzrError, match="by 2.5 a token"), flatten_subgroups=True):
        world.run()
    assert (world.version, world.outcomes) == (0, [])


@pytest.mark.parametrize(("precision", "mismatch"), [("float32", 0.02), ("bfloat16", 0.3), ("float32", nan)])
def test_a_mismatch_on_the_check_text_stops_the_run_before_a_step_starts_on_that_version(precision, mismatch):
    world = World(replace(make_config(max_lag=2), precision=precision), Random(0), check_mismatch=mismatch)
    with pytest.RaisesGroup(pytest.RaisesExc(AzrError, match="On version 1"), flatten_subgroups=True):
        world.run()
    assert max(request.step for request, _, _ in world.requests) == 2


def test_staleness_alone_stops_nothing():
    class Stale(World):
        def stats_of(self, step):
            return {"deduction/solve": BatchStats(0, 0, 0, 2.5 if step else 0, 0)}

    world = Stale(make_config(max_lag=2), Random(0), fixed_delay=1, check_mismatch=0.01).run()
    assert [outcome.fresh_mismatch for outcome in world.outcomes] == [0.01] * 7


@settings(max_examples=8)
@given(data=st.data(), max_lag=st.integers(0, 3), version=st.integers(0, 8))
def test_a_resumed_run_draws_from_the_buffers_that_an_unbroken_one_did(
    tmp_path_factory, data, max_lag, version
):
    placement = data.draw(st.sampled_from(PLACEMENTS))
    config, drawn, take = data.draw(configs(max_lag, placement)), {}, Buffers.take_pools
    with patch.object(Buffers, "take_pools", lambda self, step: drawn.setdefault(step, take(self, step))):
        world, version = World(config, Random(0)).run(), min(version, config.steps)
    with lock_run(tmp_path_factory.mktemp("run"), config) as directory:
        for played in (world.seeded, *world.outcomes):
            directory.record(rows_of(played, world, Screen(config.oversight)))
        directory.checkpoints.path(version).mkdir(parents=True)
        resumed = directory.read_buffers(config.selfplay.kinds)
    for step in range(version, version + max_lag + 1):
        pools = resumed.take_pools(step), drawn.get(step) or world.buffers.take_pools(step)
        ours, theirs = ({kind: list(tasks) for kind, tasks in pool.items()} for pool in pools)
        assert ours == theirs


async def test_a_stall_is_reported_with_what_the_run_waits_for(autojump_clock):
    activity = Activity()
    with pytest.raises(AzrError, match="waiting for the sampler"), activity.busy["sampler"]:
        await activity.watch_for_stall(60)
    assert trio.current_time() == pytest.approx(60)
