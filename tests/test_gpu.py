"""Each branch that only a GPU takes. They need no network: every model is random."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

from azr import open_run
from engine.config import Config, LearnerSettings, SamplerSettings
from engine.learning.trainer import Trainer
from engine.messages import Batch, RankBudget, Request, Sample, Update
from engine.model.attention import Causal
from engine.model.loading import load_model
from engine.model.memory import rank_bytes
from engine.model.shape import Shape
from engine.model.tokenizer import Tokenizer
from engine.monitor.metrics import Metrics
from engine.node.gpus import visible_gpus
from engine.sampling.builtin.decoder import Decoder
from engine.support.activity import Activity
from tests.naive import gradient_error
from tests.runs import assert_whole, sets
from tests.tiny import gap, make_model, plain_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
GPU = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def one_rank():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_variable_length_attention_matches_the_cpus_with_a_shared_prompt():
    query, key, value = (torch.randn(30, heads, 64) for heads in (4, 2, 2))
    index = torch.tensor([*range(14), *range(9), *range(14, 20), *range(20, 30)])

    def attend(device, dtype):
        causal = Causal([14, 6, 10], device, [14, 15, 10], index.to(device))
        return causal(0, *(tensor.to(device, dtype) for tensor in (query, key, value)), None).float().cpu()

    assert (attend(GPU, torch.bfloat16) - attend(torch.device("cpu"), torch.float32)).abs().max() < 0.05


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"kl_weight": 0.5}, {"lora_rank": 4}], ids=str)
def test_gradients_in_bf16(one_rank, tiny, options):
    assert gradient_error(tiny, LearnerSettings(clip=0.99, ratio_cap=1e3, **options), "bfloat16", GPU) < 0.15


@pytest.mark.parametrize("lora_rank", [0, 16])
def test_the_memory_arithmetic_covers_the_real_peak(one_rank, tmp_path, lora_rank):
    sizes = {"hidden_size": 2048, "intermediate_size": 11008, "num_attention_heads": 16, "head_dim": 128}
    folder = make_model(tmp_path, "qwen2", vocab_size=151936, **sizes)
    config = Config(str(folder), learner=LearnerSettings(lora_rank=lora_rank))
    budget = RankBudget(chunk_logits=2**28, roomy=False)
    torch.cuda.reset_peak_memory_stats()
    trainer = Trainer(load_model(str(folder), "auto", 128), config, GPU, budget)
    samples = [Sample([first] * 6144, [2] * 8096, [-12.0] * 8096, 1.0, 1.0) for first in range(2)]
    trainer.accumulate(Batch("longest", samples, last=True), Update())
    trainer.step(1e-6)
    assert torch.cuda.max_memory_allocated() < sum(rank_bytes(Shape.read(folder), config, 1, budget).values())


def test_the_builtin_sampler(tiny):
    decoder = Decoder(load_model(str(tiny), torch.bfloat16, 128).to(GPU), Tokenizer(tiny), SamplerSettings())
    decoder.submit(0, Request(prompt=list(range(30)), n=4, max_tokens=20))
    while not (replies := decoder.advance()):
        pass
    assert max(gap(plain_model(tiny), list(range(30)), sample) for sample in replies[0][1]) < 0.08


def test_each_gpu_has_its_metrics():
    families = Metrics("run", Config("m"), Activity(), gpus=visible_gpus()).collect()
    counts = [len(family.samples) for family in families if family.name.startswith("azr_gpu_")]
    assert counts == [torch.cuda.device_count()] * 3


@pytest.mark.parametrize(
    ("gpus", "settings"),
    [
        (1, ""),
        (1, "sampler.backend=sglang"),
        (1, "learner.lora_rank=8"),
        (1, "sampler.backend=sglang learner.lora_rank=8"),
        (1, "sampler.backend=sglang precision=float32"),
        (3, "learner.ranks=2"),
        (2, "sampler.backend=sglang sampler.servers=1 sampler.sync=broadcast"),
        (3, "sampler.backend=sglang sampler.servers=1 sampler.tensor_parallel=2 learner.ranks=1"),
    ],
)
def test_a_run_trains_and_resumes(azr, lottery, tmp_path, gpus, settings):
    if torch.cuda.device_count() < gpus or ("sglang" in settings and not importlib.util.find_spec("sglang")):
        pytest.skip(f"needs {gpus} GPUs, and SGLang if it is named")
    model = make_model(tmp_path / "model", "qwen2", hidden_size=256, head_dim=64, initializer_range=0.02)
    for steps in (3,) if "sglang" in settings else (3, 5):
        result = azr(
            "train", lottery, "--run-dir=run", *sets(f"model={model} device=auto steps={steps} {settings}")
        )
        assert (result.returncode, result.stderr) == (0, "")
    assert_whole(tmp_path / "run", steps)
    assert max(step.mismatch["lottery/solve"] for step in open_run(tmp_path / "run").steps()) < 0.1
