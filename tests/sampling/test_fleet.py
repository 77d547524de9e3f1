"""The fleet on a virtual clock, with faults that a real server cannot be made to show on cue."""

import json
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import trio
from msgspec.structs import replace

from engine.config import Config, SamplerSettings
from engine.errors import AzrError
from engine.messages import CheckText, Request, Weights
from engine.node.restarts import Restarts
from engine.sampling.sglang import http
from engine.sampling.sglang.checksums import CheckedPush
from engine.sampling.sglang.connection import Connection, CutOff, HttpReply, Unreachable
from engine.sampling.sglang.fleet import Fleet, Member
from engine.sampling.sglang.launch import FleetLauncher
from engine.sampling.sglang.server import SglangServer
from engine.support.activity import Activity
from engine.support.concurrency import background, each

REQUEST = Request(prompt=[1, 2], max_tokens=2, step=7)
PATIENCE = 100
VERSION_3 = Weights(3, "", {})
ADAPTER_3 = Weights(3, "", {}, adapter=True, check=CheckText([1, 2], [-2.0]))


def reply_with(status, text="", **fields):
    return HttpReply(status, (json.dumps(fields) if fields else text).encode())


def generated(version, finish="length", check_logprob=-2.0):
    meta = {
        "input_token_logprobs": [[None, 1, None], [check_logprob, 2, None]],
        "finish_reason": {"type": finish},
        "output_token_logprobs": [[-0.5, 11, None], [-1.5, 12, None]],
        "weight_versions": [{"version": version, "start": 0, "end": 2}],
    }
    return reply_with(200, meta_info=meta)


@pytest.fixture
def fleet_of(monkeypatch):
    """Opens a fleet on version 3. A server's `faults` are its next replies to /generate."""
    servers = {}

    async def answer(connection, _method, route, headers, content):
        server = servers[connection._url.port]
        body = json.loads(content or "{}")
        server.keys[route] = headers.get("authorization")
        await trio.sleep(float("inf") if server.frozen else 1)
        server.calls.append(body.get("mode", route))
        if route in ("pause_generation", "continue_generation"):
            server.paused = route == "pause_generation"
        if route == "health" and (server.paused or not server.healthy):
            return reply_with(503)
        while route == "generate" and server.paused:  # noqa: ASYNC110
            await trio.sleep(1)
        server.version = body.get("weight_version", server.version)
        if route == "load_lora_adapter":
            server.adapters.append(body["lora_name"])
        if route != "generate":
            return reply_with(200, ranks=[], data=[], weight_version=server.version)
        if body["lora_path"] not in (None, *server.adapters):
            return reply_with(400, text="Got LoRA adapter that has never been loaded")
        server.bodies.append(body)
        reply = server.faults.pop(0) if server.faults else generated(server.version)
        if isinstance(reply, Exception):
            raise reply
        return reply

    @asynccontextmanager
    async def open_server(port, has_served):
        await trio.sleep(30)
        servers[port].version, servers[port].frozen, servers[port].adapters = "default", False, []
        servers[port].paused, servers[port].healthy = False, True
        yield SglangServer(http.Client(f"http://127.0.0.1:{port}"))

    @asynccontextmanager
    async def open_fleet(count, weights=VERSION_3):
        servers.update(
            {port: SimpleNamespace(faults=[], bodies=[], keys={}, calls=[]) for port in range(1, count + 1)}
        )
        members = [Member(str(port), partial(open_server, port)) for port in servers]
        activity = Activity()
        config = Config("none", sampler=SamplerSettings(patience_seconds=PATIENCE))
        fleet = Fleet(members, config, activity, Restarts(3, activity))
        async with background(*(partial(fleet.tend, member) for member in members)):
            await fleet.load(weights)
            fleet.restarted = activity.restarts
            with trio.fail_after(100 * PATIENCE):
                yield fleet, *servers.values()

    monkeypatch.setattr(Connection, "call", answer)
    return open_fleet


@pytest.mark.parametrize("fault", [CutOff("reset"), reply_with(503), generated("3", "abort")])
async def test_a_passing_fault_is_retried(autojump_clock, fleet_of, fault):
    async with fleet_of(1) as (fleet, server):
        server.faults = [fault, fault]
        [sample] = await fleet.sample(REQUEST)
    assert (sample.tokens, sample.logprobs, sample.versions) == ([11, 12], [-0.5, -1.5], [3, 3])
    assert [body["priority"] for body in server.bodies] == [3 - 7] * 3
    assert not fleet.restarted


@pytest.mark.parametrize(
    ("reply", "cause", "tries"),
    [
        (CutOff("reset"), "Cannot reach SGLang at http://127.0.0.1:1: reset", 5),
        (Unreachable("refused"), "refused. That is 4 times since the last checkpoint", 4),
        (reply_with(400, error="too long"), "400.*too long", 1),
        (reply_with(401), "refused the key.*AZR_SGLANG_API_KEY", 1),
        (reply_with(200, text="<html>"), "cannot read", 1),
    ],
)
async def test_a_lasting_fault_is_raised_with_its_cause(autojump_clock, fleet_of, reply, cause, tries):
    with pytest.RaisesGroup(pytest.RaisesExc(AzrError, match=cause), flatten_subgroups=True):
        async with fleet_of(1) as (fleet, server):
            server.faults = [reply] * 9
            await fleet.sample(REQUEST)
    assert len(server.bodies) == tries


async def test_requests_go_by_load_and_each_stays_whole(autojump_clock, fleet_of):
    requests = [Request(prompt=[index], n=8 if index < 2 else 1, max_tokens=2) for index in range(30)]
    async with fleet_of(3) as (fleet, *servers):
        await each(fleet.sample, requests)
    seen = [Counter(body["input_ids"][0] for body in s.bodies if body["return_logprob"]) for s in servers]
    assert sum(map(len, seen)) == 30
    assert max(counts.total() for counts in seen) <= 44 / 3 + 7


async def test_a_retry_goes_to_another_server(autojump_clock, fleet_of):
    async with fleet_of(2) as (fleet, failing, healthy):
        failing.faults = [reply_with(503)] * 9
        await fleet.sample(REQUEST)
    assert (len(failing.bodies), len(healthy.bodies)) == (1, 1)


@pytest.mark.parametrize("during_a_push", [False, True])
async def test_a_frozen_servers_requests_move_and_it_returns_with_current_weights(
    autojump_clock, fleet_of, during_a_push
):
    async with fleet_of(2) as (fleet, frozen, _):
        frozen.frozen = True
        if during_a_push:
            await fleet.load(Weights(4, "", {}))
        assert all(await each(fleet.sample, [REQUEST] * 4))
        assert not frozen.bodies
        await fleet.load(Weights(5, "", {}))
        for _ in range(30):
            assert {samples[0].versions[0] for samples in await each(fleet.sample, [REQUEST] * 4)} == {5}
            await trio.sleep(1)
    assert frozen.bodies
    assert fleet.restarted == {"1": 1}


async def test_a_server_that_restarted_unseen_gets_the_weights_again(autojump_clock, fleet_of):
    async with fleet_of(1) as (fleet, server):
        server.version = "default"
        assert (await fleet.sample(REQUEST))[0].versions == [3, 3]


async def test_a_server_that_lost_its_adapter_gets_the_current_one(autojump_clock, fleet_of):
    async with fleet_of(1, ADAPTER_3) as (fleet, server):
        await fleet.load(replace(ADAPTER_3, version=4))
        server.adapters = []
        assert (await fleet.sample(REQUEST))[0].versions == [4, 4]
    assert [name.split("-")[1] for name in server.adapters] == ["4"]
    assert fleet.restarted == {"1": 1}


async def test_a_server_that_comes_back_with_another_model_serves_nothing(autojump_clock, fleet_of):
    with pytest.RaisesGroup(pytest.RaisesExc(AzrError, match="On version 3"), flatten_subgroups=True):
        async with fleet_of(1, ADAPTER_3) as (fleet, server):
            server.adapters = []
            server.faults = [generated("default", check_logprob=-3.0)]
            await fleet.sample(REQUEST)
    assert all("logprob_start_len" in body for body in server.bodies)


async def test_a_paused_server_is_not_a_hung_one(autojump_clock, fleet_of):
    async with fleet_of(2, ADAPTER_3) as (fleet, *servers), trio.open_nursery() as nursery, fleet.paused():
        assert all(server.paused for server in servers)
        nursery.start_soon(fleet.sample, REQUEST)
        await trio.sleep(3 * PATIENCE)
        nursery.start_soon(fleet.load, replace(ADAPTER_3, version=4))
        await trio.sleep(20 * PATIENCE)
        assert [len(server.bodies) for server in servers] == [1, 1]  # the first check text
    assert not fleet.restarted
    assert not any(server.paused for server in servers)


@pytest.mark.parametrize("load_after", [-2.5, -1.5, -0.5, 0, 0.5, 1.5, 5, 8.5, 9.5, 11, 12.5])
async def test_a_load_at_any_point_of_a_turn_does_not_end_it(autojump_clock, fleet_of, load_after):
    async def load():
        await trio.sleep(5 + load_after)
        await fleet.load(Weights(4, "", {}))

    async with fleet_of(1) as (fleet, server):
        server.calls.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(load)
            await trio.sleep(5)
            async with fleet.paused():
                for _ in range(100):
                    assert server.paused
                    await trio.sleep(0.1)
        assert (await fleet.sample(REQUEST))[0].versions == [4, 4]
    assert server.calls.count("retract") == 1
    assert server.calls[server.calls.index("retract") + 1] == "update_weights_from_disk"


@pytest.mark.parametrize("freezes", ["before", "during"])
async def test_a_server_that_hangs_around_a_turn_is_replaced(autojump_clock, fleet_of, freezes):
    async with fleet_of(1) as (fleet, server):
        server.frozen = freezes == "before"
        async with fleet.paused():
            server.frozen = freezes == "during"
            await trio.sleep(2 * PATIENCE)
            assert server.paused  # One that joins during the turn does so paused.
        assert (await fleet.sample(REQUEST))[0].versions == [3, 3]
    assert fleet.restarted == {"1": 1}


async def test_a_server_that_hangs_is_found_between_short_turns(autojump_clock, fleet_of):
    async with fleet_of(1) as (fleet, server):
        server.healthy = False
        while not fleet.restarted:
            async with fleet.paused():
                await trio.sleep(PATIENCE / 4)
            await trio.sleep(PATIENCE / 20)
    assert 4 * PATIENCE < trio.current_time() < 12 * PATIENCE


async def test_a_turn_that_is_cancelled_leaves_no_server_paused(autojump_clock, fleet_of):
    async with fleet_of(2) as (fleet, *servers):
        for seconds in (0.5, 1.5, 9):
            with trio.move_on_after(seconds):
                async with fleet.paused():
                    await trio.sleep_forever()
            await trio.sleep(5)
            assert not any(server.paused for server in servers)


async def test_priorities_keep_older_steps_first_in_a_few_values(autojump_clock, fleet_of):
    async with fleet_of(1) as (fleet, server):
        for version in range(4, 40):
            await fleet.load(Weights(version, "", {}))
            for step in (-1, version, version + 1, version + 2):
                await fleet.sample(replace(REQUEST, step=step))
    assert [body["priority"] for body in server.bodies] == [1, 0, -1, -2] * 36


async def test_a_stop_during_the_first_push_leaves_no_server_scrambled(autojump_clock):
    calls = []

    async def post(route, action="transfer", **_):
        calls.append(action)
        await trio.sleep(1)
        return b'{"ranks": [{"checksums": {"weight": "1"}}]}'

    with trio.move_on_after(2.5):
        await CheckedPush(SimpleNamespace(post=post)).push(Weights(0, "", {"weight": 1}), post)
    assert calls == ["transfer", "checksum", "reset_tensors", "transfer"]


async def test_each_route_gets_its_key(autojump_clock, fleet_of, monkeypatch):
    monkeypatch.setenv(http.API_KEY, "plain\n")
    monkeypatch.setenv(http.ADMIN_KEY, "admin")
    async with fleet_of(1) as (fleet, server):
        await fleet.sample(REQUEST)
    assert (server.keys["generate"], server.keys["pause_generation"]) == ("Bearer plain", "Bearer admin")


async def test_a_users_server_that_hung_is_attached_again_only_once_it_generates(autojump_clock, fleet_of):
    async with fleet_of(2) as (_, hung, _):  # The servers outlive this fleet.
        settings = SamplerSettings(
            urls=("http://127.0.0.1:1", "http://127.0.0.1:2"), patience_seconds=PATIENCE
        )
        activity = Activity()
        launcher = FleetLauncher(
            Config("none", sampler=settings), None, None, None, None, None, activity, Restarts(1, activity)
        )
    async with launcher.open() as fleet:
        await fleet.load(VERSION_3)
        hung.healthy = False  # Its scheduler hangs, and it still answers `model_info`.
        await trio.sleep(10 * PATIENCE)
        assert fleet.serving() == fleet.members[1:]
        await fleet.load(Weights(4, "", {}))
        hung.healthy = True
        await trio.sleep(PATIENCE)
        assert fleet.serving() == fleet.members
        assert hung.version == "4"
        assert activity.restarts.total() == 1
