"""Faults that a real server cannot be made to show on cue. None may come back as a sample."""

import json

import httpx2
import pytest

from engine.errors import AzrError
from engine.messages import Request
from engine.sampling.sglang import Server, SGLangSampler

REQUEST = Request(prompt=[1, 2], max_tokens=2, step=7)


def generated(finish="length", version="3"):
    meta = {
        "finish_reason": {"type": finish},
        "output_token_logprobs": [[-0.5, 11, None], [-1.5, 12, None]],
        "weight_versions": [{"version": version, "start": 0, "end": 2}],
    }
    return httpx2.Response(200, json={"meta_info": meta})


def replaying(*replies):
    """A sampler whose server gives these replies in turn, and the bodies of the requests that it got."""
    bodies = []

    def answer(request):
        bodies.append(json.loads(request.content))
        reply = replies[min(len(bodies), len(replies)) - 1]
        if isinstance(reply, Exception):
            raise reply
        return reply

    client = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    return SGLangSampler([Server("http://127.0.0.1", client)]), bodies


@pytest.mark.parametrize("fault", [httpx2.ReadError("reset"), httpx2.Response(503), generated("abort")])
async def test_a_passing_fault_is_retried(autojump_clock, fault):
    sampler, bodies = replaying(fault, fault, generated())
    [sample] = await sampler.sample(REQUEST)
    assert (sample.tokens, sample.logprobs, sample.versions) == ([11, 12], [-0.5, -1.5], [3, 3])
    assert [body["priority"] for body in bodies] == [-7] * 3


@pytest.mark.parametrize(
    ("reply", "cause", "tries"),
    [
        (httpx2.ConnectError("refused"), "Cannot reach SGLang at http://127.0.0.1: refused", 5),
        (httpx2.Response(400, json={"error": "too long"}), "400.*too long", 1),
        (generated(version="default"), "may have restarted", 1),
        (httpx2.Response(200, text="<html>"), "cannot read", 1),
    ],
)
async def test_a_lasting_fault_is_raised_with_its_cause(autojump_clock, reply, cause, tries):
    sampler, bodies = replaying(reply)
    with pytest.RaisesGroup(pytest.RaisesExc(AzrError, match=cause), flatten_subgroups=True):
        await sampler.sample(REQUEST)
    assert len(bodies) == tries
