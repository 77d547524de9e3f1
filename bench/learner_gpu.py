"""The learner's MFU on one GPU, with random weights in Qwen2.5's shapes, at the paper's lengths."""

import gc
import sys
from collections.abc import Iterator

import torch

from bench.learner import count_tokens, learner_step, padded_step, paper_batches, start_lone_rank
from bench.random_models import random_model
from bench.timing import Measurement, Side, Work, take_turns, versus
from engine.config import Config
from engine.learning.trainer import Trainer
from engine.messages import Batch, RankBudget, Update
from engine.model.loading import pick_device
from engine.model.shape import QWEN, Shape
from engine.node.gpus import visible_gpus

_BUDGET = RankBudget(chunk_logits=1 << 28)  # as the memory plan has it where there is room


def run() -> Iterator[Measurement]:
    gpus = visible_gpus()
    card = gpus[0].card if gpus else None
    if card is None:
        print("learner-gpu: not measured, since there is no GPU of a known peak", file=sys.stderr)
        return
    device = pick_device()
    batches = paper_batches(size=8, shrink=1)
    start_lone_rank("nccl")
    for size in ("1.5B", "3B"):
        shape = QWEN[size]
        mfu_per_rate = 100 * _flops_per_token(shape, batches) / card.flops

        # The two do not fit together, so here the sides go one after the other.
        model = random_model(shape, attention="azr")
        trainer = Trainer(model, Config(size, precision="bfloat16"), device, _BUDGET)
        ours = _measure(learner_step(trainer, batches, Update()), mfu_per_rate)
        del trainer, model

        peer_model = random_model(shape, attention="sdpa").train()
        peer_model.gradient_checkpointing_enable()
        peer = _measure(padded_step(peer_model, batches, samples_a_pass=1), mfu_per_rate)
        del peer_model
        yield versus(f"learner-gpu-{size}", "% MFU", ours=ours, baseline=peer)


def _flops_per_token(shape: Shape, batches: list[Batch]) -> float:
    samples = [sample for batch in batches for sample in batch.samples]
    flops = sum(shape.training_flops(len(sample.prompt), [len(sample.tokens)]) for sample in samples)
    return flops / count_tokens(batches)


def _measure(step: Work, mfu_per_rate: float) -> Side:
    """Times one side alone. `mfu_per_rate` is the MFU, in percent, of one token a second."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    [side] = take_turns({"alone": step}, rounds=2).values()
    return Side(
        rates=[rate * mfu_per_rate for rate in side.rates],
        peak_gb=torch.cuda.max_memory_allocated() / 1e9,
    )
