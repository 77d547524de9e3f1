import json

import pytest
import trio
from msgspec.structs import replace

from engine.config import Config, LearnerSettings, SamplerSettings, SelfPlay
from engine.config_file import load
from engine.errors import AzrError
from engine.messages import Request, Weights
from engine.model import memory
from engine.model.shape import QWEN
from engine.node.gpus import CARDS, Gpu
from engine.planning.costs import Hardware, ServerCosts, Workload
from engine.planning.server import ModelServer, Tally
from engine.planning.simulation import Simulation
from engine.planning.split import settle_split, with_split
from engine.support.concurrency import background, each

H100 = CARDS["H100"]
SMALL = Config("m", selfplay=SelfPlay(batch_size=4), sampler=SamplerSettings(backend="sglang"))


def test_shapes_have_their_published_sizes():
    assert [round(shape.parameters / 1e9, 1) for shape in QWEN.values()] == [1.5, 3.1, 7.6, 14.8]


@pytest.mark.parametrize(
    ("preset", "size", "least"), [("paper-3b", "3B", 1), ("paper", "7B", 3), ("paper-14b", "14B", 5)]
)
def test_the_papers_models_fit_on_80_gb_cards(preset, size, least):
    config = load(preset)
    fitting = [r for r in range(1, 8) if memory.fits(QWEN[size], config, r, config.selfplay.longest, 80e9)]
    assert fitting[0] == least


@pytest.mark.parametrize(("cache", "expected"), [(1000, [2 + 12, 14 + 11]), (130, [1 + 11, 12 + 1 + 22])])
async def test_a_modelled_server_batches_within_its_cache(autojump_clock, cache, expected):
    costs = ServerCosts(1, 0.1, 0, 0.01, 5, True, cache, 99)
    server = ModelServer(costs, lambda request: [request.max_tokens], Tally())

    async def ask(length):
        await trio.sleep(length / 1e6)
        await server.sample(Request(prompt=[0] * 100, max_tokens=length))
        return trio.current_time()

    async with background(server.run):
        times = await each(ask, [10, 20])
    assert times == pytest.approx(expected, abs=0.01)


async def test_a_sync_costs_its_pause_and_a_new_prefill(autojump_clock):
    server = ModelServer(ServerCosts(1, 0, 0, 0.1, 5, True, 1000, 99), lambda _: [20], tally := Tally())
    async with background(server.run, lambda: server.sample(Request(prompt=[0] * 100, max_tokens=20))):
        await trio.sleep(10 + 10)
        await server.load(Weights(1, "", {}))
        await trio.sleep(1)
    assert tally.syncing == pytest.approx(5 + (100 + 10) * 0.1)


@pytest.mark.parametrize(("mfu", "max_lag", "limit"), [(0.001, 2, "learner"), (0.4, 0, "longest episode")])
def test_no_step_beats_its_bounds_and_the_largest_is_the_limit(mfu, max_lag, limit):
    config = with_split(replace(SMALL, max_lag=max_lag), 3, 5, 1)
    predicted = Simulation(config, Hardware(QWEN["7B"], H100, 8, mfu * H100.flops), Workload()).run()
    assert predicted.limit == limit
    assert 0.97 < predicted.step_seconds / predicted.bounds[limit] < 1.15


def test_train_takes_the_best_split_unless_told_otherwise():
    gpus = [Gpu(str(index), "NVIDIA H100 80GB HBM3", 80e9, None) for index in range(8)]
    settled = settle_split(SMALL, QWEN["14B"], gpus)
    assert settled.learner.ranks >= 5
    assert settled.learner.ranks + settled.sampler.servers * settled.sampler.tensor_parallel == 8
    assert settled.max_lag == SMALL.max_lag
    assert (
        settle_split(replace(SMALL, learner=LearnerSettings(ranks=6)), QWEN["14B"], gpus).learner.ranks == 6
    )
    with pytest.raises(AzrError, match="No split of 4 GPUs"):
        settle_split(SMALL, QWEN["14B"], gpus[:4])


def test_the_command_plans_offline_and_from_a_past_run(azr, lottery):
    plan = json.loads(azr("plan", "paper", "--gpus=4", "--set=selfplay.batch_size=4", "--json").stdout)
    assert [(split["ranks"], split["servers"]) for split in plan["splits"]] == [(3, 1)]
    assert plan["lags"][-1]["step_seconds"] < plan["step_seconds"]
    azr("train", lottery, "--run-dir=past")
    assert "Simulated: CPU, with lengths and rates from past" in azr("plan", lottery, "--like=past").stdout
