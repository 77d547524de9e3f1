"""The built-in sampler beside transformers' `generate`: same model, prompts, lengths and core."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bench.timing import CPU_PRECISION, SMALL_MODEL, Result, compare, use_one_core
from engine.config import SamplerSettings
from engine.messages import Request
from engine.model.folder import fetch
from engine.model.loading import load_model, torch_dtype
from engine.model.tokenizer import Tokenizer
from engine.sampling.builtin.decoder import Decoder

# name: (prompt lengths, samples of each, tokens in a sample)
SHAPES = {
    "sampler": ([192] * 4, 8, 32),
    "sampler-single": ([192], 1, 32),
    "sampler-ragged": ([24, 48, 80, 120, 160, 200, 300, 400], 1, 32),
    "sampler-long-prompts": ([2048], 1, 16),
    "sampler-long-samples": ([64] * 2, 4, 192),
}


def run() -> Iterator[Result]:
    use_one_core()
    for name, shape in SHAPES.items():
        yield _measure(name, fetch(SMALL_MODEL), *shape)
    yield _measure("sampler-360m", fetch(SMALL_MODEL.replace("135M", "360M")), [192] * 2, 4, 32)


def _measure(name: str, folder: Path, lengths: list[int], n: int, new: int) -> Result:
    dtype = torch_dtype(CPU_PRECISION)
    plain: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    tokenizer = Tokenizer(folder)
    tokenizer.end_ids.clear()  # both sides make exactly `new` tokens
    decoder = Decoder(load_model(str(folder), dtype, max(lengths) + new), tokenizer, SamplerSettings())
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(100, plain.config.vocab_size, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]

    def ours() -> int:
        for ticket, length in enumerate(lengths):
            decoder.submit(
                ticket, Request(prompt=ids[ticket, -length:].tolist(), n=n, max_tokens=new, seed=ticket)
            )
        made = 0
        while not decoder.idle:
            made += sum(len(sample.tokens) for _, samples in decoder.advance() for sample in samples)
        return made

    @torch.inference_mode()
    def baseline() -> int:
        output = plain.generate(
            ids,
            attention_mask=mask.long(),
            do_sample=True,
            top_k=0,
            num_return_sequences=n,
            max_new_tokens=new,
            eos_token_id=None,
        )
        return int(output[:, max(lengths) :].numel())

    return compare(name, "tokens/s", ours, baseline, rounds=2)
