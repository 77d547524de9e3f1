"""The plain path beside the packed one, on a model that can take either."""

from collections.abc import Iterator
from functools import partial
from random import Random

import torch

from bench.decoding import sampled_tokens
from bench.learner import learner_step, start_lone_rank
from bench.timing import CPU_PRECISION, SMALL_MODEL, Measurement, Work, compare, use_one_core
from engine.config import Config, LearnerSettings
from engine.learning.trainer import Trainer
from engine.messages import Batch, Sample, Update
from engine.model.folder import fetch
from engine.model.loading import load_model, torch_dtype
from engine.model.structure import Model, shape_of
from engine.model.tokenizer import Tokenizer
from engine.node.sampler_memory import cpu_budget
from engine.sampling.builtin.decoder import Decoder

_PROMPT_TOKENS = 96
_RESPONSE_TOKENS = 16
_CONFIG = Config(SMALL_MODEL, precision=CPU_PRECISION, learner=LearnerSettings(recompute=False))


def run() -> Iterator[Measurement]:
    use_one_core()
    start_lone_rank("gloo")
    rng = Random(0)
    prompts = [rng.choices(range(100, 40_000), k=_PROMPT_TOKENS) for _ in range(8)]
    for name, work in {"sampler": _sampling, "learner": _training}.items():
        plain = work(_model(packed=False), prompts)
        packed = work(_model(packed=True), prompts)
        yield compare(f"plain-{name}", "tokens/s", ours=plain, baseline=packed, rounds=2)


def _model(packed: bool) -> Model:
    model = load_model(str(fetch(SMALL_MODEL)), torch_dtype(CPU_PRECISION))
    if not packed:
        model.set_attn_implementation("sdpa")
    return model


def _sampling(model: Model, prompts: list[list[int]]) -> Work:
    """Eight probes of each prompt."""
    tokenizer = Tokenizer(fetch(SMALL_MODEL), chat=False)
    tokenizer.end_ids.clear()
    decoder = Decoder(model, tokenizer, cpu_budget(_CONFIG, shape_of(model)))
    return partial(sampled_tokens, decoder, prompts, samples=8, limit=_RESPONSE_TOKENS)


def _training(model: Model, prompts: list[list[int]]) -> Work:
    """One response to each prompt, as the default config trains."""
    logprobs = [-10.0] * _RESPONSE_TOKENS
    samples = [
        Sample(prompt, prompt[:_RESPONSE_TOKENS], logprobs, advantage=1.0, weight=1.0) for prompt in prompts
    ]
    trainer = Trainer(model, _CONFIG, torch.device("cpu"))
    return learner_step(trainer, [Batch("only", samples, last=True)], Update())
