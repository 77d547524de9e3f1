"""The built-in sampler under a limit that no sample reaches, and with ten times the requests.

The model is two random layers of SmolLM2's, with a small vocabulary, so that the sampler's own work shows.
"""

from collections.abc import Iterator
from functools import partial
from random import Random

import transformers

from bench.decoding import sampled_tokens
from bench.timing import CPU_PRECISION, SMALL_MODEL, Measurement, compare, use_one_core
from engine.config import Config
from engine.model.folder import fetch
from engine.model.loading import torch_dtype
from engine.model.structure import PACKED_ATTENTION
from engine.model.survey import read_shape
from engine.model.tokenizer import Tokenizer
from engine.node.sampler_memory import cpu_budget
from engine.sampling.builtin.decoder import Decoder
from engine.sampling.builtin.samples import OpenSample

_VOCABULARY = 2048
_PROMPT_TOKENS = 100
_SAMPLES = 8
_LENGTHS = range(80, 121)


class _EndsNearOneHundred(Decoder):
    def _ended(self, sample: OpenSample) -> bool:
        scatter = 17 * (_SAMPLES * sample.opened.ticket + sample.index)
        return len(sample.tokens) == _LENGTHS[scatter % len(_LENGTHS)]


def run() -> Iterator[Measurement]:
    use_one_core()
    folder = fetch(SMALL_MODEL)
    small = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=2, vocab_size=_VOCABULARY)
    model = transformers.AutoModelForCausalLM.from_config(
        small, attn_implementation=PACKED_ATTENTION, dtype=torch_dtype(CPU_PRECISION)
    )
    # It caches as many tokens as the whole model would.
    budget = cpu_budget(Config(SMALL_MODEL, precision=CPU_PRECISION), read_shape(folder))
    sample = partial(_sample, _EndsNearOneHundred(model.eval(), Tokenizer(folder), budget))
    yield compare(
        "sampler-limit",
        "tokens/s, under a limit of 8,096 against 128",
        ours=partial(sample, requests=64, limit=8096),
        baseline=partial(sample, requests=64, limit=128),
        rounds=2,
    )
    yield compare(
        "sampler-requests",
        "tokens/s, with 160 requests against 16",
        ours=partial(sample, requests=160, limit=8096),
        baseline=partial(sample, requests=16, limit=8096),
        rounds=2,
    )


def _sample(decoder: Decoder, *, requests: int, limit: int) -> int:
    prompts = [Random(seed).choices(range(_VOCABULARY), k=_PROMPT_TOKENS) for seed in range(requests)]
    return sampled_tokens(decoder, prompts, samples=_SAMPLES, limit=limit)
