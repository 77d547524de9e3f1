import random

import pytest
import torch

from engine.config import Config, SamplerSettings
from engine.errors import AzrError
from engine.messages import Request
from engine.model.loading import load_model
from engine.model.shape import Shape
from engine.model.tokenizer import Tokenizer
from engine.node.sampler_memory import cpu_budget
from engine.sampling.builtin.decoder import Decoder, draw
from engine.sampling.builtin.pieces import pieces
from tests.tiny import ARCHITECTURES, gap, plain_model


def make_decoder(folder, dtype=torch.float32, **settings):
    budget = cpu_budget(Config(str(folder), sampler=SamplerSettings(**settings)), Shape.read(folder))
    return Decoder(load_model(str(folder), dtype, 256), Tokenizer(folder), budget)


def drain(decoder):
    replies = []
    while not decoder.idle:
        replies += decoder.advance()
    return dict(replies)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08)])
def test_logprobs_match_the_plain_model_as_requests_join_and_leave(
    tiny_models, architecture, dtype, tolerance
):
    folder, rng = tiny_models(architecture), random.Random(0)
    decoder, requests, replies = make_decoder(folder, dtype, max_running=24), [], {}
    for ticket in range(24):
        prompt = rng.choices(range(256), k=rng.choice([1, 7, 30, 90]))
        n, length, temperature = rng.choice([1, 1, 3, 8]), rng.choice([1, 9, 40]), rng.choice([0.7, 1.0])
        requests.append(Request(prompt=prompt, n=n, max_tokens=length, temperature=temperature, seed=ticket))
        decoder.submit(ticket, requests[-1])
        for _ in range(rng.randrange(5)):
            replies |= {} if decoder.idle else dict(decoder.advance())
    replies |= drain(decoder)
    model = plain_model(folder)
    for ticket, request in enumerate(requests):
        assert len(replies[ticket]) == request.n
        assert (
            max(gap(model, request.prompt, sample, request.temperature) for sample in replies[ticket])
            < tolerance
        )


def test_samples_of_a_request_share_one_prefill(tiny):
    decoder, seen = make_decoder(tiny), []
    decoder._model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: seen.append(ids[0].numel())
    )
    decoder.submit(0, Request(prompt=list(range(50)), n=8, max_tokens=2))
    drain(decoder)
    assert seen == [50, 8]


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours(tiny):
    request = Request(prompt=[1, 2, 3], n=2, max_tokens=10, seed=5)
    alone, crowded = make_decoder(tiny), make_decoder(tiny)
    crowded.submit(0, Request(prompt=[9] * 20, n=3, max_tokens=4))
    for decoder in (alone, crowded):
        decoder.submit(1, request)
    assert [s.tokens for s in drain(alone)[1]] == [s.tokens for s in drain(crowded)[1]]


@pytest.mark.parametrize("limit", [{"max_running": 1}, {"cache_gb": 1e-9}])
def test_older_steps_go_first_when_not_all_fit(tiny, limit):
    decoder = make_decoder(tiny, **limit)
    for ticket, step in enumerate([3, 1, 2, 1]):
        decoder.submit(ticket, Request(prompt=[1], n=2, max_tokens=8 - ticket, step=step))
    assert list(drain(decoder)) == [1, 3, 2, 0]


def test_draws_follow_the_distribution_and_never_take_an_impossible_token():
    logits = torch.tensor([0, 0.1, 0, 0.6, 0.3, 0]).log().expand(1002, -1)
    tokens, _ = draw(logits, [1.0] * 1002, [(i + 0.5) / 1000 for i in range(1000)] + [0.0, 1 - 1e-16])
    assert torch.tensor(tokens).bincount(minlength=6).tolist() == [0, 101, 0, 600, 301, 0]


def test_logits_that_are_not_finite_are_an_error_and_not_a_sample():
    with pytest.raises(AzrError, match="not finite"):
        draw(torch.tensor([[0.0, torch.nan]]), [1.0], [0.5])


@pytest.mark.parametrize(
    ("cache", "running", "sizes"), [(1000, 99, [5]), (30, 99, [2, 2, 1]), (1, 3, [1] * 5)]
)
def test_the_pieces_of_a_request_fit_and_give_its_samples(tiny, cache, running, sizes):
    request = Request(prompt=list(range(10)), n=5, max_tokens=8, seed=3)
    decoder = make_decoder(tiny, torch.float32)

    def tokens(part):
        decoder.submit(0, part)
        while not (replies := decoder.advance()):
            pass
        return [sample.tokens for sample in replies[0][1]]

    parts = pieces(request, cache, running)
    assert [part.n for part in parts] == sizes
    assert [sample for part in parts for sample in tokens(part)] == tokens(request)
