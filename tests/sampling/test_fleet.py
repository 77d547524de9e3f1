"""The fleet on a virtual clock, with faults that a real server cannot be made to show on cue."""

import json
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import httpx2
import pytest
import trio

from engine.errors import AzrError
from engine.messages import Request, Weights
from engine.node.restarts import Restarts
from engine.sampling.sglang import http
from engine.sampling.sglang.fleet import Fleet, Member
from engine.sampling.sglang.server import Server
from engine.support.concurrency import background, each

REQUEST = Request(prompt=[1, 2], max_tokens=2, step=7)
PATIENCE = 100


def generated(version, finish="length"):
    meta = {
        "finish_reason": {"type": finish},
        "output_token_logprobs": [[-0.5, 11, None], [-1.5, 12, None]],
        "weight_versions": [{"version": version, "start": 0, "end": 2}],
    }
    return httpx2.Response(200, json={"meta_info": meta})


@pytest.fixture
def fleet_of(monkeypatch):
    """Opens a fleet on version 3. A server's `faults` are its next replies to /generate."""
    servers = {}

    async def answer(request):
        server, route = servers[request.url.port], request.url.path[1:]
        body = json.loads(request.content or "{}")
        server.keys[route] = request.headers.get("authorization")
        await trio.sleep(float("inf") if server.frozen else 1)
        server.version = body.get("weight_version", server.version)
        if route != "generate":
            return httpx2.Response(200, json={"ranks": []})
        server.bodies.append(body)
        reply = server.faults.pop(0) if server.faults else generated(server.version)
        if isinstance(reply, Exception):
            raise reply
        return reply

    @asynccontextmanager
    async def life(port, has_served):
        await trio.sleep(30)
        servers[port].version, servers[port].frozen = "default", False
        yield Server(http.Client(f"http://127.0.0.1:{port}"))

    @asynccontextmanager
    async def open_fleet(count, restarts=3):
        servers.update({port: SimpleNamespace(faults=[], bodies=[], keys={}) for port in range(1, count + 1)})
        members, allowance = [Member(str(port), partial(life, port)) for port in servers], Restarts(restarts)
        fleet = Fleet(members, PATIENCE, allowance.spend, lambda: None)
        async with background(*(partial(fleet.tend, member) for member in members)):
            await fleet.load(Weights(3, "", {}))
            fleet.restarted = allowance.total
            with trio.fail_after(100 * PATIENCE):
                yield fleet, *servers.values()

    monkeypatch.setattr(http, "_connector", lambda: partial(httpx2.MockTransport, answer))
    return open_fleet


@pytest.mark.parametrize("fault", [httpx2.ReadError("reset"), httpx2.Response(503), generated("3", "abort")])
async def test_a_passing_fault_is_retried(autojump_clock, fleet_of, fault):
    async with fleet_of(1) as (fleet, server):
        server.faults = [fault, fault]
        [sample] = await fleet.sample(REQUEST)
    assert (sample.tokens, sample.logprobs, sample.versions) == ([11, 12], [-0.5, -1.5], [3, 3])
    assert [body["priority"] for body in server.bodies] == [-7] * 3
    assert not fleet.restarted


@pytest.mark.parametrize(
    ("reply", "cause", "tries"),
    [
        (httpx2.ReadError("reset"), "Cannot reach SGLang at http://127.0.0.1:1: reset", 5),
        (httpx2.ConnectError("refused"), "refused. That is 4 times since the last checkpoint", 4),
        (httpx2.Response(400, json={"error": "too long"}), "400.*too long", 1),
        (httpx2.Response(401), "refused the key.*AZR_SGLANG_API_KEY", 1),
        (httpx2.Response(200, text="<html>"), "cannot read", 1),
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
        failing.faults = [httpx2.Response(503)] * 9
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


async def test_each_route_gets_its_key(autojump_clock, fleet_of, monkeypatch):
    monkeypatch.setenv(http.API_KEY, "plain\n")
    monkeypatch.setenv(http.ADMIN_KEY, "admin")
    async with fleet_of(1) as (fleet, server):
        await fleet.sample(REQUEST)
    assert (server.keys["generate"], server.keys["pause_generation"]) == ("Bearer plain", "Bearer admin")
