import random

import pytest
import torch

from engine.config import Config, SamplerSettings
from engine.errors import AzrError
from engine.messages import Request
from engine.model.loading import load_model
from engine.model.survey import read_shape
from engine.model.tokenizer import Tokenizer
from engine.node.sampler_memory import cpu_budget
from engine.sampling.builtin.decoder import Decoder
from engine.sampling.builtin.drawing import draw, narrow
from tests.tiny import ARCHITECTURES, gap, plain_model


def make_decoder(folder, dtype=torch.float32, **settings):
    budget = cpu_budget(
        Config(str(folder), precision="float32", sampler=SamplerSettings(**settings)), read_shape(folder)
    )
    return Decoder(load_model(str(folder), dtype), Tokenizer(folder), budget)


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
        prompt = rng.choices(range(256), k=rng.choice([1, 7, 64, 150]))
        n, length, temperature = rng.choice([1, 1, 3, 8]), rng.choice([1, 9, 70]), rng.choice([0.7, 1.0])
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
    decoder = make_decoder(tiny)
    seen = count_passes(decoder)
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


def test_each_row_is_narrowed_as_its_own_request_says():
    settings = [{"temperature": 0}, {}, {"top_p": 0.7}, {"top_p": 0.7, "temperature": 0.2}] * 10
    logits = torch.tensor([0.1, 0.5, 0.1, 0.3]).log().repeat(len(settings), 1)
    narrow(logits, [Request(prompt=[1], max_tokens=1, **options) for options in settings])
    assert logits.isfinite().int().tolist() == [[0, 1, 0, 0], [1, 1, 1, 1], [0, 1, 0, 1], [0, 1, 0, 0]] * 10


def count_passes(decoder):
    """A list that gets the number of tokens in each of the model's passes."""
    seen = []
    decoder._model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: seen.append(ids[0].numel())
    )
    return seen


TOKEN_GB = 1024e-9  # of the tiny model's cache


@pytest.mark.parametrize("limit", [{"cache_gb": 1e-9}, {"cache_gb": 600 * TOKEN_GB}, {"max_running": 3}])
def test_samples_are_the_same_however_few_fit_together(tiny, limit):
    roomy = make_decoder(tiny)
    cramped = make_decoder(tiny, **limit)
    roomy_passes = count_passes(roomy)
    cramped_passes = count_passes(cramped)
    prompts = [list(range(length)) for length in (70, 3, 130, 64)]
    for ticket, n in enumerate([5, 1, 2, 1]):
        # Among all tokens, rounding would tip about one draw in a thousand over to the next one.
        narrowly = {"temperature": 0.5, "top_p": 0.5}
        request = Request(prompt=prompts[ticket], n=n, max_tokens=80 + 20 * ticket, seed=ticket, **narrowly)
        roomy.submit(ticket, request)
        cramped.submit(ticket, request)
    expected = drain(roomy)
    replies = drain(cramped)
    assert len(cramped_passes) > len(roomy_passes)
    assert len({tuple(sample.tokens) for sample in replies[0]}) == 5
    for ticket, wanted_samples in expected.items():
        for sample, wanted in zip(replies[ticket], wanted_samples, strict=True):
            assert sample.tokens == wanted.tokens
            assert sample.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


def test_a_limit_that_no_sample_reaches_holds_none_back(tiny):
    passes = []
    for limit in (128, 8096):
        decoder = make_decoder(tiny, cache_gb=10_000 * TOKEN_GB)
        passes.append(count_passes(decoder))
        for ticket in range(8):
            stop = tuple("abcdefghijklmnopqrstuvwxyz")
            decoder.submit(
                ticket, Request(prompt=[ticket] * 9, n=8, max_tokens=limit, stop=stop, seed=ticket)
            )
        drain(decoder)
    assert passes[0] == passes[1]
    assert passes[0][0] == 8 * 9


def test_a_cancelled_request_is_worked_on_no_more(tiny):
    decoder = make_decoder(tiny, max_running=4)
    for ticket in range(3):
        decoder.submit(ticket, Request(prompt=[ticket] * 70, n=2, max_tokens=6))
    decoder.advance()
    decoder.advance()
    assert decoder.cancel(0)  # It is running.
    assert decoder.cancel(2)  # It is waiting.
    passes = count_passes(decoder)
    [(ticket, samples)] = drain(decoder).items()
    assert (ticket, passes) == (1, [2] * 4)
    assert max(gap(plain_model(tiny), [1] * 70, sample) for sample in samples) < 1e-4
    assert not decoder.cancel(1)


def test_samples_that_are_set_aside_go_on_together_from_one_copy_of_their_prompt(tiny):
    decoder = make_decoder(tiny, cache_gb=24 * 64 * TOKEN_GB)
    decoder._tokenizer.end_ids.clear()
    passes = count_passes(decoder)
    prompts = [[1] * 64, [2] * 320]
    for ticket, prompt in enumerate(prompts):
        decoder.submit(ticket, Request(prompt=prompt, n=4, max_tokens=(150, 520)[ticket]))
    replies = drain(decoder)
    prefills = [tokens for tokens in passes if tokens > 8]
    assert prefills[:2] == [64 + 320, 320 + 4 * 129]
    model = plain_model(tiny)
    assert max(gap(model, prompts[ticket], sample) for ticket in (0, 1) for sample in replies[ticket]) < 1e-4
