"""The built-in sampler beside transformers' `generate`: same model, prompts, lengths and core."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from bench.decoding import sampled_tokens
from bench.timing import CPU_PRECISION, SMALL_MODEL, Measurement, compare, use_one_core
from engine.config import Config
from engine.model.folder import fetch
from engine.model.loading import load_model, torch_dtype
from engine.model.survey import read_shape
from engine.model.tokenizer import Tokenizer
from engine.node.sampler_memory import cpu_budget
from engine.sampling.builtin.decoder import Decoder

_LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class SamplingLoad(NamedTuple):
    """What both sides sample in one round."""

    prompt_lengths: list[int]
    samples: int  # of each prompt
    new_tokens: int  # in each sample
    model: str = SMALL_MODEL


_LOADS = {
    "sampler": SamplingLoad([192] * 4, samples=8, new_tokens=32),
    "sampler-single": SamplingLoad([192], samples=1, new_tokens=32),
    "sampler-ragged": SamplingLoad([24, 48, 80, 120, 160, 200, 300, 400], samples=1, new_tokens=32),
    "sampler-long-prompts": SamplingLoad([2048], samples=1, new_tokens=16),
    "sampler-long-samples": SamplingLoad([64] * 2, samples=4, new_tokens=192),
    "sampler-360m": SamplingLoad([192] * 2, samples=4, new_tokens=32, model=_LARGER_MODEL),
}


def run() -> Iterator[Measurement]:
    use_one_core()
    for name, load in _LOADS.items():
        yield _measure(name, load)


def _measure(name: str, load: SamplingLoad) -> Measurement:
    folder = fetch(load.model)
    dtype = torch_dtype(CPU_PRECISION)
    peer_model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    tokenizer = Tokenizer(folder)
    tokenizer.end_ids.clear()
    model = load_model(str(folder), dtype)
    budget = cpu_budget(Config(load.model, precision=CPU_PRECISION), read_shape(folder))
    return against_generate(name, load, Decoder(model, tokenizer, budget), peer_model)


def against_generate(name: str, load: SamplingLoad, decoder: Decoder, peer_model: Any) -> Measurement:
    """Times both sides. The decoder must know no end token, so that both make exactly `new_tokens`."""
    lengths = load.prompt_lengths
    longest = max(lengths)

    # A prompt is the end of its row, and the mask hides the rest from the peer.
    generator = torch.Generator().manual_seed(0)
    ids_BT = torch.randint(100, peer_model.config.vocab_size, (len(lengths), longest), generator=generator)
    mask_BT = torch.arange(longest, 0, -1) <= torch.tensor(lengths)[:, None]

    def ours() -> int:
        prompts = [ids_BT[row, -length:].tolist() for row, length in enumerate(lengths)]
        return sampled_tokens(decoder, prompts, samples=load.samples, limit=load.new_tokens)

    @torch.inference_mode()
    def peer() -> int:
        output_BT = peer_model.generate(
            ids_BT.to(peer_model.device),
            attention_mask=mask_BT.to(peer_model.device, torch.long),
            do_sample=True,
            top_k=0,
            num_return_sequences=load.samples,
            max_new_tokens=load.new_tokens,
            eos_token_id=None,
        )
        return int(output_BT[:, longest:].numel())

    return compare(name, "tokens/s", ours=ours, baseline=peer, rounds=2)
