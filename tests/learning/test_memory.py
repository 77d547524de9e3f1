"""The planned peak of a rank's memory against the real trainer's, at the paper's sizes and lengths."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
import transformers
from msgspec.structs import replace
from torch.distributed.tensor import DTensor

from engine.config import Config, LearnerSettings
from engine.learning.trainer import Trainer
from engine.messages import Batch, Sample, Update
from engine.model.memory import rank_bytes
from engine.model.shape import QWEN
from engine.model.survey import read_shape
from tests.learning.fake_rank import fake_model, fake_rank, qwen_config
from tests.naive import BUDGETS

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
GB = 1e9
SMALL_CHUNK = 2**25

# What a pass holds: the tokens of its prompt, how many responses follow it, and the tokens of each.
MOST_PARTS = (6144, 64, 160)  # more keys than attention gathers at once
MOST_KEYS = (6140, 9, 1138)  # as many as it does
MOST_LOGITS = (1, 2, 8192)
MOST_SAMPLES = (96, 508, 32)
LONGEST = (6144, 1, 8096)


@dataclass
class Case:
    model: str
    ranks: int = 1
    lora_rank: int = 0
    keeps: str = "shards"
    chunk_logits: int = 2**28
    kl_weight: float = 0.0
    recompute: bool = True
    precision: str = "bfloat16"

    def __str__(self):
        changed = [
            f"{key}={value}" for key, value in vars(self).items() if value != getattr(Case, key, value)
        ]
        return ",".join([self.model, *changed])


def measure(make_model, config, ranks, budget, passes):
    """The peak bytes while the trainer is made, and in a step of these passes with a version on each side."""
    with fake_rank(ranks) as meter:
        model = make_model()  # in host memory, so not counted
        with meter:
            trainer = Trainer(model, config, torch.device("cpu"), budget)
            starting = meter.take_peak()
            for weight in model.parameters():
                if not isinstance(weight, DTensor):  # It is not sharded, and on a GPU would have been copied.
                    meter.count(weight.untyped_storage())
                    starting += weight.nbytes

            trainer.score([1] * 256)
            trainer.snapshot()
            for number, (prompt, responses, length) in enumerate(passes, 1):
                samples = [
                    Sample([rank] * prompt, [2] * length, [0.0] * length, 1.0, 1.0) for rank in range(ranks)
                ]
                trainer.accumulate(Batch("only", samples * responses, last=number == len(passes)), Update())
            trainer.step(1e-6)
            trainer.score([1] * 256)
            trainer.snapshot()
            return starting, meter.take_peak()


def assert_plan_is_tight(case, shape, passes):
    settings = LearnerSettings(lora_rank=case.lora_rank, kl_weight=case.kl_weight, recompute=case.recompute)
    config = Config("none", precision=case.precision, learner=settings)
    budget = replace(BUDGETS[case.keeps], chunk_logits=case.chunk_logits)
    planned = sum(rank_bytes(shape, config, case.ranks, budget).values()) / GB
    make_model = partial(fake_model, qwen_config(shape), "azr")
    starting, training = (peak / GB for peak in measure(make_model, config, case.ranks, budget, passes))
    print(f"{case}: {starting:.2f} GB to start, {training:.2f} to train, {planned:.2f} planned")
    assert max(starting, training) <= planned <= max(1.1 * training, training + 1.5)


@pytest.mark.parametrize(
    "case",
    [
        Case("7B", lora_rank=16),
        Case("3B"),
        Case("3B", lora_rank=16, chunk_logits=SMALL_CHUNK),
        Case("1.5B", lora_rank=16),  # Its peak is the loss's, where one more byte a logit would show.
        Case("7B", ranks=8, keeps="weights"),
        Case("14B", ranks=8),
    ],
    ids=str,
)
def test_the_plan_covers_the_peak_of_three_layers_closely(case):
    assert_plan_is_tight(case, replace(QWEN[case.model], layers=3), [MOST_PARTS, MOST_LOGITS])


@pytest.mark.soak
@pytest.mark.parametrize(
    "case",
    [
        Case("7B", lora_rank=16),
        Case("7B", lora_rank=16, keeps="gradients"),
        Case("3B"),
        Case("3B", keeps="gradients"),
        Case("3B", chunk_logits=SMALL_CHUNK),
        Case("1.5B", lora_rank=16, chunk_logits=SMALL_CHUNK),
        Case("3B", lora_rank=16, chunk_logits=SMALL_CHUNK),
        Case("7B", ranks=2),
        Case("7B", ranks=4),
        Case("7B", ranks=8),
        Case("7B", ranks=8, keeps="weights"),
        Case("7B", ranks=2, keeps="weights"),
        Case("3B", keeps="weights"),
        Case("7B", ranks=4, lora_rank=16, keeps="weights"),
        Case("7B", ranks=8, keeps="gradients"),
        Case("14B", ranks=8),
        Case("7B", ranks=4, lora_rank=16),
        Case("7B", ranks=4, lora_rank=16, keeps="gradients"),
        Case("7B", lora_rank=16, kl_weight=0.1),
        Case("7B", ranks=4, kl_weight=0.1),
        Case("7B", ranks=8, kl_weight=0.1, keeps="gradients"),
        Case("1.5B", recompute=False),
        Case("1.5B", lora_rank=16, recompute=False),
        Case("1.5B", precision="float32"),
        Case("1.5B", precision="float32", keeps="gradients"),
        Case("1.5B", lora_rank=16, precision="float32"),
        Case("1.5B", ranks=2, precision="float32", keeps="gradients"),
    ],
    ids=str,
)
def test_the_plan_covers_the_peak_of_a_whole_model_closely(case):
    passes = [LONGEST, MOST_LOGITS, MOST_KEYS]
    # In fp32 each sample is attended to alone, so many of them take minutes here, and no more memory.
    if case.precision == "bfloat16":
        passes += [MOST_PARTS, MOST_SAMPLES]
    assert_plan_is_tight(case, QWEN[case.model], passes)


@pytest.mark.soak
@pytest.mark.parametrize("lora_rank", [0, 16])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gemma2", {"num_attention_heads": 2, "num_key_value_heads": 1}),
        ("gemma2", {"vocab_size": 1000}),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], "vocab_size": 1000}),
    ],
    ids=["capped-logits", "kept-scores", "logits", "linear-attention"],
)
def test_the_plan_covers_the_peak_on_the_plain_path(tmp_path, family, sizes, lora_rank):
    """Two layers in the widths of the family's default config."""
    model_config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **sizes)
    model_config.save_pretrained(tmp_path)
    config = Config("none", precision="bfloat16", learner=LearnerSettings(lora_rank=lora_rank))
    budget = replace(BUDGETS["shards"], chunk_logits=2**28)
    planned = sum(rank_bytes(read_shape(tmp_path), config, 1, budget).values()) / GB
    peak = max(measure(partial(fake_model, model_config), config, 1, budget, [LONGEST])) / GB
    print(f"{family}: {peak:.2f} GB at the peak, {planned:.2f} planned")
    assert peak <= planned <= 1.5 * peak
