"""Each branch that only a GPU takes. They need no network: every model is random."""

import gc
import math

import pytest
import torch
import torch.distributed as dist
from msgspec.structs import replace

from azr import open_run, train
from engine.config import Config, LearnerSettings
from engine.config_file import load
from engine.learning.trainer import Trainer
from engine.messages import Batch, Request, Sample, SamplerBudget, Update
from engine.model.attention import Causal
from engine.model.loading import load_model, torch_dtype
from engine.model.memory import rank_bytes
from engine.model.survey import read_shape
from engine.model.tokenizer import Tokenizer
from engine.monitor.metrics import Metrics
from engine.node.gpus import visible_gpus
from engine.runtime.fitting import fit_to_node
from engine.sampling.backend import sglang_python
from engine.sampling.builtin.decoder import Decoder
from engine.support.activity import Activity
from tests.naive import BUDGETS, gradient_error
from tests.runs import assert_whole, sets
from tests.tiny import gap, make_model, plain_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
GPU = torch.device("cuda", 0)
HAS_BFLOAT16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
needs_bfloat16 = pytest.mark.skipif(not HAS_BFLOAT16, reason="needs bf16")
BFLOAT16 = pytest.param("bfloat16", marks=needs_bfloat16)
# The widths of Qwen2.5's 3B, in two layers.
WIDE = {"hidden_size": 2048, "intermediate_size": 11008, "num_attention_heads": 16, "head_dim": 128}
WIDE |= {"vocab_size": 151936, "max_position_embeddings": 32768, "initializer_range": 0.02}


@pytest.fixture(scope="module")
def one_rank():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("precision", [BFLOAT16, "float32"])
@pytest.mark.parametrize("window", [None, 5])
def test_attention_matches_the_cpus_with_a_shared_prompt(precision, window):
    query, key, value = (torch.randn(30, heads, 64) for heads in (4, 2, 2))
    index = torch.tensor([*range(14), *range(9), *range(14, 20), *range(20, 30)])

    def attend(device, dtype):
        causal = Causal([14, 6, 10], device, [14, 15, 10], index.to(device))
        return (
            causal(0, *(tensor.to(device, dtype) for tensor in (query, key, value)), None, window)
            .float()
            .cpu()
        )

    assert (
        attend(GPU, torch_dtype(precision)) - attend(torch.device("cpu"), torch.float32)
    ).abs().max() < 0.05


@needs_bfloat16
@pytest.mark.parametrize("options", [{}, {"compile": True}, {"kl_weight": 0.5}, {"lora_rank": 4}], ids=str)
def test_gradients_in_bf16(one_rank, tiny, options):
    assert gradient_error(tiny, LearnerSettings(clip=0.99, ratio_cap=1e3, **options), "bfloat16", GPU) < 0.15


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_gradients_in_fp32(one_rank, tiny, lora_rank):
    assert gradient_error(tiny, LearnerSettings(lora_rank=lora_rank), "float32", GPU) < 1e-3


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("wide"), "qwen2", **WIDE)


@pytest.mark.parametrize("precision", [BFLOAT16, "float32"])
@pytest.mark.parametrize("keeps", ["shards", "gradients"])
@pytest.mark.parametrize("lora_rank", [0, 16])
def test_the_memory_plan_covers_a_ranks_real_peak(one_rank, wide, lora_rank, keeps, precision):
    config = Config(str(wide), precision=precision, learner=LearnerSettings(lora_rank=lora_rank))
    budget = replace(BUDGETS[keeps], chunk_logits=2**28)
    planned = sum(rank_bytes(read_shape(wide), config, 1, budget).values())
    if planned > 0.9 * visible_gpus()[0].memory:
        pytest.skip("needs a larger GPU")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer = Trainer(load_model(str(wide), "auto"), config, GPU, budget)
    samples = [Sample([first] * 6144, [2] * 8096, [-12.0] * 8096, 1.0, 1.0) for first in range(2)]
    samples += [Sample([3] * 6144, [2] * 160, [-12.0] * 160, 1.0, 1.0)] * 64
    trainer.accumulate(Batch("longest", samples, last=True), Update())
    trainer.step(1e-6)
    trainer.snapshot()
    assert 0.8 * planned < torch.cuda.max_memory_allocated() - before < planned


@pytest.mark.parametrize("precision", [BFLOAT16, "float32"])
@pytest.mark.parametrize("cache_tokens", [600, 10_000])
def test_the_builtin_sampler(tiny, precision, cache_tokens):
    model = load_model(str(tiny), torch_dtype(precision)).to(GPU)
    budget = SamplerBudget(math.inf, cache_tokens, max_running=64, prefill_tokens=200)
    decoder = Decoder(model, Tokenizer(tiny), budget)
    prompts = [list(range(length)) for length in (70, 3, 130, 64)]
    for ticket, n in enumerate([5, 1, 2, 1]):
        decoder.submit(ticket, Request(prompt=prompts[ticket], n=n, max_tokens=100, seed=ticket))
    replies = {}
    while not decoder.idle:
        replies.update(decoder.advance())
    plain = plain_model(tiny)
    gaps = [gap(plain, prompt, sample) for ticket, prompt in enumerate(prompts) for sample in replies[ticket]]
    assert max(gaps) < (0.08 if precision == "bfloat16" else 1e-3)


@pytest.mark.parametrize("lora_rank", [0, 16])
def test_turns_on_one_gpu_stay_within_the_least_memory_that_the_plan_accepts(
    lottery, wide, tmp_path, monkeypatch, lora_rank
):
    """The rest of the GPU is taken up, so a side that needs more than was planned runs out."""
    gc.collect()
    torch.cuda.empty_cache()
    first = visible_gpus()[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first.id)
    settings = {"model": wide, "device": "auto", "sampler.backend": "builtin", "learner.lora_rank": lora_rank}
    settings |= {"steps": 3, "selfplay.max_response_tokens": 512, "learner.micro_batch_tokens": 2048}
    config, node = fit_to_node(load(lottery, settings))
    ballast_bytes = int(first.free - node.hardware.least_memory(config) - 100e6)
    ballast = torch.empty(ballast_bytes, dtype=torch.uint8, device=GPU)
    run = train(lottery, tmp_path / "run", settings)
    del ballast
    torch.cuda.empty_cache()
    assert run.config.placement == "turns"
    assert_whole(run.path, 3)
    assert all(0 < step.useful_share <= 1 for step in run.steps())


def test_each_gpu_has_its_metrics():
    families = Metrics("run", Config("m"), Activity(), gpus=visible_gpus()).collect()
    counts = [len(family.samples) for family in families if family.name.startswith("azr_gpu_")]
    assert counts == [torch.cuda.device_count()] * 3


@pytest.mark.parametrize(
    ("gpus", "settings"),
    [
        (1, "sampler.backend=builtin placement=turns"),
        (1, "sampler.backend=builtin placement=turns learner.lora_rank=8"),
        (1, "sampler.backend=sglang placement=turns"),
        (1, "sampler.backend=sglang placement=turns learner.lora_rank=8"),
        (1, "sampler.backend=sglang placement=turns precision=float32"),
        (2, "sampler.backend=sglang placement=turns sampler.tensor_parallel=2"),
        (3, "sampler.backend=builtin learner.ranks=2"),
        (2, "sampler.backend=sglang sampler.servers=1 sampler.sync=broadcast"),
        (3, "sampler.backend=sglang sampler.servers=1 sampler.tensor_parallel=2 learner.ranks=1"),
    ],
)
def test_a_run_trains_and_resumes(azr, lottery, tmp_path, gpus, settings):
    if torch.cuda.device_count() < gpus or ("sglang" in settings and not sglang_python(Config("m")).exists()):
        pytest.skip(f"needs {gpus} GPUs, and SGLang if it is named")
    torch.cuda.empty_cache()
    model = make_model(tmp_path / "model", "qwen2", hidden_size=256, head_dim=64, initializer_range=0.02)
    for steps in (3,) if "sglang" in settings else (3, 5):
        result = azr(
            "train", lottery, "--run-dir=run", *sets(f"model={model} device=auto steps={steps} {settings}")
        )
        assert (result.returncode, result.stderr) == (0, "")
    assert_whole(tmp_path / "run", steps)
    assert max(step.mismatch["lottery/solve"] for step in open_run(tmp_path / "run").steps()) < 0.1
