"""The planner's models of a server and of a learner."""

import re

import pytest
import trio
from msgspec.structs import replace

from engine.config import Config, SamplerSettings, SelfPlay
from engine.messages import Batch, RankBudget, Request, Sample, Weights
from engine.model.shape import QWEN, Shape
from engine.node.cards import CARDS
from engine.planning import parallel
from engine.planning.choice import cost_of_builtin
from engine.planning.costs import Hardware, PassCosts, RankCosts, ServerCosts, rank_costs, server_costs
from engine.planning.layouts import with_layout
from engine.planning.server import ModelServer, Tally
from engine.planning.simulation import Simulation
from engine.planning.stand_ins import ModelLearner
from engine.planning.workload import Workload
from engine.support.concurrency import background, each

H100 = CARDS["H100"]
NODE = Hardware.by_datasheet(QWEN["7B"], H100, gpus=8)
SMALL = Config("m", selfplay=SelfPlay(batch_size=4), sampler=SamplerSettings(backend="sglang"))
QWEN3_8B = Shape(36, 4096, 12288, 32, 8, 128, 151936, tied=False, context=40960)


def costs(row=0.0, prefill=0.0, cache=1000):
    return ServerCosts(
        passes=PassCosts(1, row, 0, prefill), cache_tokens=cache, max_running=99, sync=5, pause=1
    )


def test_shapes_have_their_published_sizes():
    assert [round(shape.parameters / 1e9, 1) for shape in (*QWEN.values(), QWEN3_8B)] == [
        1.5,
        3.1,
        7.6,
        14.8,
        8.2,
    ]


# From tgarg01/silybench-data: Qwen3-8B in bf16 on one H100.
@pytest.mark.parametrize(
    ("requests", "prompt", "length", "rate"), [(396, 128, 1024, 13322), (40, 2048, 2048, 2815)]
)
async def test_decoding_is_within_a_quarter_of_published_rates(
    autojump_clock, requests, prompt, length, rate
):
    hardware = Hardware.by_datasheet(QWEN3_8B, H100, gpus=2)
    config = with_layout(replace(SMALL, selfplay=SelfPlay()), "split", ranks=1)
    budget = hardware.plan_memory(config).sampler
    server = ModelServer(server_costs(config, hardware, budget), lambda _: [length], Tally())
    async with background(server.run):
        await each(server.sample, [Request(prompt=range(prompt), max_tokens=length)] * requests)
    print(modelled := requests * length / trio.current_time())
    assert modelled == pytest.approx(rate, rel=0.25)


@pytest.mark.parametrize(("cache", "expected"), [(1000, [2 + 12, 14 + 11]), (130, [1 + 11, 12 + 1 + 22])])
async def test_a_modelled_server_batches_within_its_cache(autojump_clock, cache, expected):
    server = ModelServer(costs(row=0.1, prefill=0.01, cache=cache), lambda ask: [ask.max_tokens], Tally())

    async def ask(length):
        await trio.sleep(length / 1e6)
        await server.sample(Request(prompt=[0] * 100, max_tokens=length))
        return trio.current_time()

    async with background(server.run):
        times = await each(ask, [10, 20])
    assert times == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("row", "decoding"), [(0.1, 2.0), (1.5, 4.0)])
async def test_launching_a_pass_overlaps_its_work_and_is_paid_for_a_prefill_too(
    autojump_clock, row, decoding
):
    launched = replace(costs(), passes=PassCosts(1, row, 0, prefill=0.001, launch=2))
    server = ModelServer(launched, lambda _: [10, 10], Tally())
    async with background(server.run):
        await server.sample(Request(prompt=[0] * 100, n=2, max_tokens=10))
    assert trio.current_time() == pytest.approx(2 + 10 * decoding)


def test_the_builtin_samplers_cost_is_given_against_sglangs():
    config = with_layout(replace(SMALL, max_lag=0, sampler=SamplerSettings(backend="builtin")), "turns", 8)
    seconds, gain = re.findall(r"\d[\d.]*", cost_of_builtin(config, NODE))
    assert float(seconds) == pytest.approx(Simulation(config, NODE, Workload()).run().step_seconds, abs=1)
    assert 2 < float(gain) < 4  # A pass of 17 ms, against one that reads the weights in 5.


async def test_a_sync_costs_its_pause_and_a_new_prefill(autojump_clock):
    server = ModelServer(costs(prefill=0.1), lambda _: [20], tally := Tally())
    async with background(server.run, lambda: server.sample(Request(prompt=[0] * 100, max_tokens=20))):
        await trio.sleep(10 + 10)
        await server.load(Weights(1, "", {}))
        await trio.sleep(1)
    assert tally.syncing == pytest.approx(5 + (100 + 10) * 0.1)


@pytest.mark.parametrize("at", [4, 15])  # in the prefill, and in decoding
async def test_a_turn_holds_a_request_up_for_its_length_and_its_pause(autojump_clock, at):
    async def take_a_turn():
        await trio.sleep(at)
        async with server.paused():
            await trio.sleep(7)

    server = ModelServer(costs(prefill=0.1), lambda _: [20], Tally())
    async with background(server.run, take_a_turn):
        await server.sample(Request(prompt=[0] * 100, max_tokens=20))
    assert trio.current_time() == pytest.approx(10 + 20 + 7 + 1)


@pytest.mark.parametrize(("samples", "passes"), [(1, 1), (8, 1), (9, 2)])
async def test_ranks_that_are_short_of_work_wait_for_the_others(autojump_clock, samples, passes):
    shape = NODE.shape
    rate = shape.training_flops(6000, [8000])  # one sample a second
    rank = RankCosts(flops=rate, each_pass=0.25, each_step=0, snapshot=0, write=0)
    learner = ModelLearner(with_layout(SMALL, "turns", ranks=8), shape, rank)
    async with background(learner.run):
        await learner.send(Batch("b", [Sample([n] * 6000, range(8000), [], 1, 1) for n in range(samples)]))
        await learner.catch_up()
    assert trio.current_time() == pytest.approx(1.25 * passes)


def test_what_a_rank_does_not_keep_is_moved_in_every_pass():
    config = with_layout(SMALL, "turns", ranks=8)
    budgets = [
        RankBudget(whole_weights=w, whole_gradients=g) for w, g in ((False,) * 2, (True, False), (True,) * 2)
    ]
    bytes_a_weight = [
        rank_costs(config, NODE, budget).each_pass * H100.link / NODE.shape.parameters * 8 / 7
        for budget in budgets
    ]
    assert bytes_a_weight == pytest.approx([2 + 2 + 4, 4, 0])


@pytest.mark.parametrize(
    ("placement", "ranks", "mfu", "max_lag", "limit"),
    [
        ("split", 3, 0.001, 2, "learner"),
        ("split", 3, 0.4, 0, "longest episode"),
        ("turns", 8, 0.0001, 2, "sampling and learning"),
    ],
)
def test_no_step_beats_its_bounds_and_the_largest_is_the_limit(placement, ranks, mfu, max_lag, limit):
    config = with_layout(replace(SMALL, max_lag=max_lag), placement, ranks)
    predicted = Simulation(config, replace(NODE, learner_flops=mfu * H100.flops), Workload()).run()
    assert predicted.limit == limit
    assert 0.9 < predicted.step_seconds / predicted.bounds[limit] < 1.15


def test_simulations_give_the_same_in_children(monkeypatch):
    def simulations():
        return [Simulation(with_layout(SMALL, "turns", 8, width), NODE, Workload()) for width in (1, 4)]

    here = [simulation.run() for simulation in simulations()]
    monkeypatch.setattr(parallel, "_LEAST_SAMPLES", 0)
    for apart, expected in zip(parallel.run_all(simulations()), here, strict=True):
        assert apart.tensor_parallel == expected.tensor_parallel
        assert apart.step_seconds == pytest.approx(expected.step_seconds)


def test_useful_work_is_the_same_wherever_it_is_done():
    layouts = [("split", 3, 1), ("turns", 8, 1), ("turns", 8, 4)]
    predicted = [Simulation(with_layout(SMALL, *layout), NODE, Workload()).run() for layout in layouts]
    seconds = [prediction.useful_share * prediction.step_seconds for prediction in predicted]
    assert seconds == pytest.approx([seconds[0]] * 3)
    assert len({prediction.step_seconds for prediction in predicted}) == 3
