"""What the runtime relies on, asked of every sampler, as real processes started the way a run starts them."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import trio
import trio.testing

from engine.concurrency import each
from engine.config import Config, Learner, Sampler, SelfPlay
from engine.errors import AzrError
from engine.learning.trainer import Trainer
from engine.messages import Batch, Request, Sample, Update
from engine.model import load_model
from engine.monitor.progress import Progress
from engine.runtime.placement import place
from engine.runtime.restarts import Restarts
from engine.runtime.samplers import Samplers
from engine.tokenizer import Tokenizer
from tests.tiny import END, as_version, gap, perturbed, plain_model

PROMPT = list(range(40, 70))
BF16_NOISE = 0.05
VERSIONS = count()


@pytest.fixture(scope="module", params=["builtin", pytest.param("sglang", marks=pytest.mark.sglang)])
def server(request, tiny, tmp_path_factory):
    """One sampler for the module, on an event loop in another thread. `call` runs a function there."""
    python = request.getfixturevalue("sglang_python") if request.param == "sglang" else None
    config = Config(
        model=str(tiny),
        selfplay=SelfPlay(max_prompt_tokens=128, max_response_tokens=512),
        sampler=Sampler(backend=request.param, python=python),
    )
    folder, started = tmp_path_factory.mktemp("sampler"), Future()

    async def host():
        parts = place(config, 1, [], cores=2), folder, folder, Progress(1), Restarts(0)
        async with Samplers(config, tiny, *parts).open() as sampler:
            done = trio.Event()
            started.set_result((sampler, trio.lowlevel.current_trio_token(), done))
            await done.wait()

    with ThreadPoolExecutor(1) as pool:
        hosting = pool.submit(trio.run, host)
        hosting.add_done_callback(lambda _: started.done() or started.set_exception(hosting.exception()))
        sampler, token, done = started.result()

        def call(function, *arguments):
            return trio.from_thread.run(function, *arguments, trio_token=token)

        def version(model, **options):
            number = next(VERSIONS)
            return as_version(model, number, folder, **options)

        yield SimpleNamespace(sampler=sampler, call=call, version=version)
        token.run_sync_soon(done.set)
        hosting.result()


@pytest.fixture
def served(server, tiny):
    """The server, just given the starting weights."""
    server.model = plain_model(tiny)
    weights = server.version(server.model)
    server.call(server.sampler.load, weights)
    server.number = weights.version
    server.sample = lambda **options: server.call(server.sampler.sample, Request(prompt=PROMPT, **options))
    return server


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_samples_come_with_their_logprobs_and_versions(served, temperature):
    samples = served.sample(n=4, max_tokens=24, temperature=temperature)
    assert len({tuple(sample.tokens) for sample in samples}) == 4
    for sample in samples:
        assert sample.versions == [served.number] * len(sample.tokens)
        assert gap(served.model, PROMPT, sample, temperature) < BF16_NOISE


def test_a_sample_ends_with_the_end_token_or_is_truncated_at_the_limit(served):
    samples = served.sample(n=64, max_tokens=60, temperature=3.0)
    assert {sample.truncated for sample in samples} == {True, False}
    for sample in samples:
        assert END not in sample.tokens[:-1]
        assert len(sample.tokens) == 60 if sample.truncated else sample.tokens[-1] == END


def test_a_stop_string_ends_a_sample_and_stays_in_it(served, tiny):
    stop, tokenizer = tuple("abcgh"), Tokenizer(tiny)
    samples = served.sample(n=16, max_tokens=400, temperature=3.0, stop=stop)
    stopped = [sample.tokens for sample in samples if sample.tokens[-1] != END and not sample.truncated]
    assert stopped
    for tokens in stopped:
        assert tokenizer.decode(tokens).endswith(stop)
        assert set(stop).isdisjoint(tokenizer.decode(tokens[:-1]))


def test_concurrent_requests_get_their_own_samples(served):
    requests = [
        Request(prompt=[index] * (1 + 3 * index), n=1 + index % 3, max_tokens=12) for index in range(20)
    ]
    for request, samples in zip(requests, served.call(each, served.sampler.sample, requests), strict=True):
        assert len(samples) == request.n
        assert all(gap(served.model, request.prompt, sample) < BF16_NOISE for sample in samples)


def test_a_new_request_reads_nothing_that_older_weights_cached(served, tiny):
    served.sample(n=2, max_tokens=4)
    changed = perturbed(tiny, seed=1)
    served.call(served.sampler.load, served.version(changed))
    for sample in served.sample(n=2, max_tokens=24):
        assert set(sample.versions) == {served.number + 1}
        assert gap(changed, PROMPT, sample) < BF16_NOISE < 0.3 < gap(served.model, PROMPT, sample)


def test_weights_change_under_running_requests(served, tiny):
    weights, samples = served.version(perturbed(tiny, seed=2)), []

    async def long_request():
        samples.extend(await served.sampler.sample(Request(prompt=PROMPT, n=16, max_tokens=500)))

    async def push_meanwhile():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(long_request)
            await trio.testing.wait_all_tasks_blocked()
            await served.sampler.sample(Request(prompt=[1], n=2, max_tokens=20))  # by now the other has begun
            await served.sampler.load(weights)

    served.call(push_meanwhile)
    assert any(set(sample.versions) == {served.number, weights.version} for sample in samples)
    for sample in samples:
        assert sample.versions == sorted(sample.versions)
        assert len(sample.tokens) == len(sample.logprobs) == len(sample.versions)


def test_a_version_that_changes_nothing_is_served(served):
    served.call(served.sampler.load, served.version(served.model))
    assert served.sample(max_tokens=1)[0].versions == [served.number + 1]


def test_a_cancelled_request_harms_no_other(served):
    async def give_up():
        with trio.move_on_after(0.02):
            await served.sampler.sample(Request(prompt=PROMPT, n=2, max_tokens=200))

    served.call(give_up)
    assert gap(served.model, PROMPT, served.sample(max_tokens=24)[0]) < BF16_NOISE


def test_after_a_push_the_sampler_and_the_learner_agree(served, tiny):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = load_model(str(tiny), "auto", 128)
    trainer = Trainer(model, Learner(learning_rate=0.02), 1.0, torch.device("cpu"), torch.float32)

    def mismatch():
        samples = [Sample(PROMPT, s.tokens, s.logprobs, 1.0, 1.0) for s in served.sample(n=4, max_tokens=24)]
        return trainer.accumulate(Batch("probe", samples, last=True), Update()).mismatch

    try:
        assert mismatch() < BF16_NOISE
        trainer.step()
        assert mismatch() > 0.3
        snapshot = SimpleNamespace(named_parameters=trainer.snapshot().items)
        served.call(served.sampler.load, served.version(snapshot))
        assert mismatch() < BF16_NOISE
    finally:
        dist.destroy_process_group()


def test_a_temperature_of_0_is_greedy_and_a_nucleus_cuts_the_tail(served):
    probs = served.model(torch.tensor([PROMPT])).logits[0, -1].detach().softmax(-1)
    likeliest = probs.argsort(descending=True).tolist()
    assert {s.tokens[0] for s in served.sample(n=4, max_tokens=1, temperature=0)} == {likeliest[0]}
    nucleus = {
        s.tokens[0] for s in served.sample(n=48, max_tokens=1, top_p=float(probs[likeliest[:4]].sum()))
    }
    assert {likeliest[0]} < nucleus <= set(likeliest[:6])


@pytest.mark.parametrize("server", [pytest.param("sglang", marks=pytest.mark.sglang)], indirect=True)
@pytest.mark.parametrize("part", ["model.", "layers.1.mlp.down_proj"])
def test_a_push_that_the_server_silently_ignored_is_caught(served, tiny, part):
    [member] = served.sampler.members
    weights = served.version(perturbed(tiny, seed=3), rename=lambda n: f"_orig_mod.{n}" if part in n else n)
    with pytest.raises(AzrError, match=f"reported loading .* but ignored .*{part}"):
        served.call(member.server.load, weights)
    assert served.sample(max_tokens=1), "the server was left paused"
    served.call(member.server.load, served.version(perturbed(tiny, seed=4)))
