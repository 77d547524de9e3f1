"""What the runtime relies on, asked of every sampler, as real processes started the way a run starts them."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest
import torch
import trio
import trio.testing
from msgspec.structs import replace

from engine.config import Config, LearnerSettings, SamplerSettings, SelfPlay
from engine.errors import AzrError
from engine.learning.publishing import Publisher
from engine.learning.trainer import Trainer
from engine.messages import Batch, LearnerSetup, ModelSource, Request, Sample, Update
from engine.model.loading import load_model, torch_dtype
from engine.model.survey import read_shape
from engine.model.tokenizer import Tokenizer
from engine.node.placement import place
from engine.node.restarts import Restarts
from engine.node.sampler_memory import cpu_budget
from engine.sampling.launch import open_sampler
from engine.sampling.sglang.server import SglangServer
from engine.support.activity import Activity
from engine.support.concurrency import each
from tests.tiny import END, adapted, as_version, gap, perturbed, plain_model

PROMPT = list(range(40, 70))
NOISE = {"float32": 1e-4, "bfloat16": 0.05}
VERSIONS = count()


def setting(backend, precision, lora_rank=0):
    marks = [pytest.mark.sglang] if backend == "sglang" else []
    return pytest.param(
        (backend, precision, lora_rank), marks=marks, id=f"{backend}-{precision}-lora{lora_rank}"
    )


SGLANG_IN_FULL = setting("sglang", "bfloat16")
SGLANG_WITH_LORA = setting("sglang", "float32", lora_rank=4)
SETTINGS = [
    setting("builtin", "float32"),
    setting("builtin", "bfloat16"),
    setting("builtin", "float32", lora_rank=4),
    SGLANG_IN_FULL,
    SGLANG_WITH_LORA,
]


@pytest.fixture(scope="module", params=SETTINGS)
def server(request, tiny, tmp_path_factory):
    """One sampler for the module, on an event loop in another thread. `call` runs a function there."""
    backend, precision, lora_rank = request.param
    python = request.getfixturevalue("sglang_python") if backend == "sglang" else None
    config = Config(
        model=str(tiny),
        placement="turns",
        precision=precision,
        selfplay=SelfPlay(max_prompt_tokens=128, max_response_tokens=512),
        sampler=SamplerSettings(backend=backend, python=python),
        learner=LearnerSettings(lora_rank=lora_rank),
    )
    folder, started = tmp_path_factory.mktemp("sampler"), Future()

    async def host():
        activity = Activity()
        options = {"logs": folder, "scratch": folder, "activity": activity, "restarts": Restarts(0, activity)}
        placement = place(config, 1, [], cores=1)
        budget = cpu_budget(config, read_shape(tiny))
        async with open_sampler(config, tiny, placement, budget, **options) as sampler:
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
            return as_version(model, number, folder, torch_dtype(precision), **options)

        def variant(seed):
            """Another policy of the kind that this sampler serves. None gives the starting one."""
            if lora_rank:
                return adapted(tiny, seed, lora_rank)
            return plain_model(tiny) if seed is None else perturbed(tiny, seed)

        yield SimpleNamespace(
            sampler=sampler,
            call=call,
            version=version,
            variant=variant,
            config=config,
            folder=folder,
            noise=NOISE[precision],
        )
        token.run_sync_soon(done.set)
        hosting.result()


@pytest.fixture
def served(server):
    """The server, just given the starting weights."""
    server.model = server.variant(None)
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
        assert gap(served.model, PROMPT, sample, temperature) < served.noise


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
        assert all(gap(served.model, request.prompt, sample) < served.noise for sample in samples)


def test_a_new_request_reads_nothing_that_older_weights_cached(served):
    served.sample(n=2, max_tokens=4)
    changed = served.variant(seed=1)
    served.call(served.sampler.load, served.version(changed))
    for sample in served.sample(n=2, max_tokens=24):
        assert set(sample.versions) == {served.number + 1}
        assert gap(changed, PROMPT, sample) < served.noise < 0.3 < gap(served.model, PROMPT, sample)


def sample_across(served, weights):
    """Long samples that began before `weights` were loaded."""
    samples = []

    async def long_request():
        samples.extend(await served.sampler.sample(Request(prompt=PROMPT, n=8, max_tokens=300)))

    async def push_meanwhile():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(long_request)
            await trio.testing.wait_all_tasks_blocked()
            await served.sampler.sample(Request(prompt=[1], n=2, max_tokens=20))  # by now the other has begun
            await served.sampler.load(weights)
            assert not samples, "the load waited for running requests"

    served.call(push_meanwhile)
    return samples


def test_weights_change_under_running_requests_and_each_token_has_its_true_version(served):
    weights = served.version(served.variant(seed=2))
    samples = sample_across(served, weights)
    keeps_its_adapter = weights.adapter and served.config.sampler.backend == "sglang"
    expected = {served.number} if keeps_its_adapter else {served.number, weights.version}
    assert {version for sample in samples for version in sample.versions} == expected
    for sample in samples:
        assert sample.versions == sorted(sample.versions)
        assert len(sample.tokens) == len(sample.logprobs) == len(sample.versions)
        older = sample.versions.count(served.number)
        opening = replace(sample, tokens=sample.tokens[:older], logprobs=sample.logprobs[:older])
        assert gap(served.model, PROMPT, opening) < served.noise


@pytest.mark.parametrize("loads", [False, True])
def test_a_pause_holds_running_requests_and_they_go_on_after_it(served, loads):
    weights = served.version(served.model)
    finished = []

    async def long_request():
        finished.extend(await served.sampler.sample(Request(prompt=PROMPT, n=8, max_tokens=150)))

    async def take_a_turn():
        start = trio.current_time()
        await long_request()
        unpaused_seconds = trio.current_time() - start
        finished.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(long_request)
            await trio.testing.wait_all_tasks_blocked()
            await served.sampler.sample(Request(prompt=[1], n=2, max_tokens=10))  # by now the other has begun
            async with served.sampler.paused():
                if loads:
                    nursery.start_soon(served.sampler.load, weights)
                await trio.sleep(1.5 * unpaused_seconds)
                assert not finished

    served.call(take_a_turn)
    assert len(finished) == 8
    assert all(gap(served.model, PROMPT, sample) < served.noise for sample in finished)
    assert served.sample(max_tokens=1)[0].versions == [weights.version if loads else served.number]


def test_an_old_adapter_is_unloaded_once_no_request_uses_it(served):
    if not served.config.learner.lora_rank or served.config.sampler.backend != "sglang":
        pytest.skip("only SGLang holds several adapters")
    [member] = served.sampler.inner.members

    def loaded():
        listing = json.loads(served.call(member.server.client.get, "v1/models"))
        return sorted(int(entry["id"].split("-")[1]) for entry in listing["data"] if entry["parent"])

    async def give_up():
        with trio.move_on_after(0.3):
            await served.sampler.sample(Request(prompt=PROMPT, n=4, max_tokens=500))

    sample_across(served, served.version(served.model))
    assert loaded() == [served.number, served.number + 1]
    served.call(give_up)
    served.call(served.sampler.load, served.version(served.model))
    assert loaded() == [served.number + 2]


def test_a_version_that_changes_nothing_is_served(served):
    served.call(served.sampler.load, served.version(served.model))
    assert served.sample(max_tokens=1)[0].versions == [served.number + 1]


def test_a_cancelled_request_harms_no_other(served):
    async def give_up():
        with trio.move_on_after(0.02):
            await served.sampler.sample(Request(prompt=PROMPT, n=2, max_tokens=200))

    served.call(give_up)
    assert gap(served.model, PROMPT, served.sample(max_tokens=24)[0]) < served.noise


def test_after_a_push_the_sampler_and_the_learner_agree(served, tiny, one_rank):
    trainer = Trainer(load_model(str(tiny), "auto"), served.config, torch.device("cpu"))
    reports = []
    setup = LearnerSetup(
        served.config, ModelSource(str(tiny), "tiny"), str(served.folder), "", check_tokens=PROMPT
    )
    publisher = Publisher(trainer, setup, reports.append)

    def publish():
        publisher.publish(next(VERSIONS), Update())
        publisher.wait()
        return reports[-1].weights

    def mismatch():
        samples = [Sample(PROMPT, s.tokens, s.logprobs, 1.0, 1.0) for s in served.sample(n=4, max_tokens=24)]
        return trainer.accumulate(Batch("probe", samples, last=True), Update()).mismatch

    old = publish()
    assert mismatch() < served.noise
    trainer.step(0.02)
    assert mismatch() > 0.3
    new = publish()
    assert served.call(served.sampler.load, replace(old, check=new.check)) > 0.3
    assert served.call(served.sampler.load, new) < served.noise
    assert mismatch() < served.noise


def test_a_temperature_of_0_is_greedy_and_a_nucleus_cuts_the_tail(served):
    # After all of PROMPT the two best logits are 3.351 and 3.324, which bf16 computes as one number.
    prompt = PROMPT[:28]
    logits = served.model(torch.tensor([prompt])).logits[0, -1].detach()
    probs = logits.softmax(-1)
    likeliest = probs.argsort(descending=True).tolist()
    assert logits[likeliest[0]] - logits[likeliest[1]] > 0.3

    def first_tokens(**options):
        samples = served.call(served.sampler.sample, Request(prompt=prompt, max_tokens=1, **options))
        return {sample.tokens[0] for sample in samples}

    assert first_tokens(n=4, temperature=0) == {likeliest[0]}
    nucleus = first_tokens(n=48, top_p=float(probs[likeliest[:4]].sum()))
    assert {likeliest[0]} < nucleus <= set(likeliest[:6])


@pytest.mark.parametrize("server", [SGLANG_IN_FULL], indirect=True)
@pytest.mark.parametrize("part", ["model.", "layers.1.mlp.down_proj"])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_push_that_the_server_silently_ignored_is_caught(served, tiny, part, is_first):
    [member] = served.sampler.inner.members
    server = SglangServer(member.server.client) if is_first else member.server
    weights = served.version(perturbed(tiny, seed=3), rename=lambda n: f"_orig_mod.{n}" if part in n else n)
    with pytest.raises(AzrError, match=f"reported loading .* but ignored .*{part}"):
        served.call(server.load, weights)
    assert served.sample(max_tokens=1), "the server was left paused"
    served.call(member.server.load, served.version(perturbed(tiny, seed=4)))
