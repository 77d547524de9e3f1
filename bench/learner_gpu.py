"""The learner's MFU on one GPU, with random weights in Qwen2.5's shapes, at the paper's lengths."""

import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch._C._distributed_c10d import HashStore

from bench.learner import padded, paper_batches, stepper
from bench.timing import Result, Side, take_turns, versus
from engine.config import Config
from engine.learning.trainer import Trainer
from engine.messages import Update
from engine.model.loading import pick_device
from engine.model.shape import QWEN, Shape
from engine.node.gpus import visible_gpus


def run() -> Iterator[Result]:
    gpus = visible_gpus()
    if not gpus or gpus[0].card is None:
        print("learner-gpu: not measured, since there is no GPU of a known peak", file=sys.stderr)
        return
    device = pick_device()
    batches = paper_batches(8, 1)
    dist.init_process_group("nccl", store=HashStore(), rank=0, world_size=1)
    samples = [sample for batch in batches for sample in batch.samples]
    for size in ("1.5B", "3B"):
        shape = QWEN[size]
        flops = sum(shape.training_flops(len(s.prompt), [len(s.tokens)]) for s in samples)
        percent = 100 * flops / sum(len(s.prompt) + len(s.tokens) for s in samples) / gpus[0].card.flops
        # The two do not fit together, so here the sides go one after the other.
        trainer = Trainer(_random_model(shape, "azr"), Config(size, precision="bfloat16"), device)
        ours = _measure(stepper(trainer, batches, Update()), percent)
        del trainer
        plain = _random_model(shape, "sdpa").train()
        plain.gradient_checkpointing_enable()
        peer = _measure(padded(plain, batches, 1), percent)
        del plain
        yield versus(f"learner-gpu-{size}", "% MFU", ours, peer)


def _measure(step: Callable[[], int], scale: float) -> Side:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    side = take_turns({"": step}, 2)[""]
    return Side([rate * scale for rate in side.rates], torch.cuda.max_memory_allocated() / 1e9)


def _random_model(shape: Shape, attention: str) -> Any:
    gc.collect()
    config = transformers.AutoConfig.for_model(
        "qwen2",
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
