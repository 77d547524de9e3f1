"""The built-in sampler beside `generate` on one GPU, with random weights in Qwen2.5's shapes."""

import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tokenizers
import torch

from bench.random_models import random_model
from bench.sampler import SamplingLoad, against_generate
from bench.timing import Measurement
from engine.messages import SamplerBudget
from engine.model.shape import QWEN
from engine.model.tokenizer import Tokenizer
from engine.sampling.builtin.decoder import Decoder

_LOADS = {
    "sampler-gpu": SamplingLoad([400] * 32, samples=8, new_tokens=96, model="7B"),
    "sampler-gpu-ragged": SamplingLoad(list(range(64, 2049, 64)), samples=1, new_tokens=96, model="7B"),
    "sampler-gpu-single": SamplingLoad([400], samples=1, new_tokens=32, model="7B"),
}
_BUDGET = SamplerBudget(math.inf, cache_tokens=100_000, max_running=512, prefill_tokens=8192)


def run() -> Iterator[Measurement]:
    if not torch.cuda.is_available():
        print("sampler-gpu: not measured, since there is no GPU", file=sys.stderr)
        return
    for name, load in _LOADS.items():
        yield _measure(name, load)


def _measure(name: str, load: SamplingLoad) -> Measurement:
    ours = random_model(QWEN[load.model], attention="azr", dtype=torch.bfloat16)
    peer = random_model(QWEN[load.model], attention="sdpa", dtype=torch.bfloat16)
    return against_generate(name, load, Decoder(ours, _endless_tokenizer(), _BUDGET), peer)


def _endless_tokenizer() -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        tokenizers.Tokenizer(tokenizers.models.BPE()).save(f"{folder}/tokenizer.json")
        return Tokenizer(Path(folder))
