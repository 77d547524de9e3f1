"""The learner beside a padded transformers loop with full logits, on the paper's mix of lengths."""

import time
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from bench.timing import (
    CPU_PRECISION,
    SMALL_MODEL,
    Measurement,
    Work,
    growth_gb,
    take_turns,
    use_one_core,
    versus,
)
from engine.config import Config, LearnerSettings, SelfPlay
from engine.learning.trainer import Trainer
from engine.messages import Batch, Sample, Update
from engine.model.folder import fetch
from engine.model.loading import load_model, torch_dtype
from engine.model.shape import Shape
from engine.model.survey import read_shape
from engine.planning.workload import Workload

_PAPER = LearnerSettings()
_TOKEN_IDS = range(100, 40_000)
_MATRIX_SIDE = 2048
_PEER_PASS_SIZE = 4


def run() -> Iterator[Measurement]:
    use_one_core()
    start_lone_rank("gloo")
    folder = str(fetch(SMALL_MODEL))
    batches = paper_batches(size=4, shrink=16)
    settings = LearnerSettings(micro_batch_tokens=768, recompute=False)
    config = Config(folder, precision=CPU_PRECISION, learner=settings)
    trainer = Trainer(load_model(folder, "auto"), config, torch.device("cpu"))
    peer_model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    update = Update()
    ours = learner_step(trainer, batches, update)
    peer = padded_step(peer_model, batches, samples_a_pass=_PEER_PASS_SIZE)

    seen = take_turns({"ours": ours, "peer": peer}, rounds=2)
    flops_rate = median(seen["ours"].rates) * update.flops / update.tokens
    mfu = flops_rate / best_matmul_rate()
    peer_flops = _padded_flops(read_shape(Path(folder)), batches) / count_tokens(batches)
    extra = peer_flops * update.tokens / update.flops
    note = f"MFU {mfu:.0%} of this core's best matmul; the peer does {extra:.2f}x the FLOPs"
    yield versus("learner", "tokens/s", ours=seen["ours"], baseline=seen["peer"], note=note)

    # Both sides also allocate their fp32 gradients in a step.
    gradients_gb = 4 * peer_model.num_parameters() / 1e9
    yield Measurement(
        "learner-memory",
        "GB beyond gradients",
        ours=growth_gb(ours) - gradients_gb,
        baseline=growth_gb(peer) - gradients_gb,
    )


def start_lone_rank(backend: str) -> None:
    """Makes this process a group of one rank, which a `Trainer` needs."""
    dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)


def paper_batches(*, size: int, shrink: int) -> list[Batch]:
    """A step's batches, each of `size` random samples, at the planner's lengths over `shrink`."""
    rng = Random(0)
    workload = Workload()
    play = SelfPlay()

    def random_ids(length: int) -> list[int]:
        return rng.choices(_TOKEN_IDS, k=max(2, length // shrink))

    def sample(batch: str) -> Sample:
        response_length = min(workload.response(batch, rng), play.max_response_tokens)
        prompt = random_ids(workload.prompt(batch))
        tokens = random_ids(response_length)
        logprobs = [-10.0] * len(tokens)
        return Sample(prompt, tokens, logprobs, advantage=rng.gauss(0, 1), weight=1 / size)

    names = [f"{kind}/{role}" for kind in play.kinds for role in ("propose", "solve")]
    return [Batch(name, [sample(name) for _ in range(size)], last=name == names[-1]) for name in names]


def learner_step(trainer: Trainer, batches: list[Batch], update: Update) -> Work:
    """A step of azr's learner, counted in tokens. Its work adds up in `update`."""

    def step() -> int:
        for batch in batches:
            trainer.accumulate(batch, update)
        trainer.step(_PAPER.learning_rate)
        return count_tokens(batches)

    return step


def padded_step(model: Any, batches: list[Batch], *, samples_a_pass: int) -> Work:
    """A step of the peer, counted in tokens. Each pass takes samples of like length."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=_PAPER.learning_rate, fused=True)

    def step() -> int:
        for batch in batches:
            ordered = sorted(batch.samples, key=_length)
            for start in range(0, len(ordered), samples_a_pass):
                _padded_pass(model, ordered[start : start + samples_a_pass])
        torch.nn.utils.clip_grad_norm_(model.parameters(), _PAPER.max_grad_norm).item()
        optimizer.step()
        optimizer.zero_grad()
        return count_tokens(batches)

    return step


def _padded_pass(model: Any, samples: list[Sample]) -> None:
    """Adds the gradient of the learner's objective, on samples that are padded on the right."""
    device = model.device

    def pad(rows: list[list[Any]]) -> Tensor:
        return pad_sequence([torch.tensor(row, device=device) for row in rows], batch_first=True)

    def after_prompt(sample: Sample, values: list[float]) -> list[float]:
        return [0.0] * (len(sample.prompt) - 1) + values

    def token_weights(sample: Sample) -> list[float]:
        return [sample.weight / len(sample.tokens)] * len(sample.tokens)

    ids_BT = pad([[*sample.prompt, *sample.tokens] for sample in samples])
    old_logprobs_BT = pad([after_prompt(sample, sample.logprobs) for sample in samples])
    weights_BT = pad([after_prompt(sample, token_weights(sample)) for sample in samples])
    advantages_B1 = pad([[sample.advantage] for sample in samples])

    in_bfloat16 = device.type == "cuda" or CPU_PRECISION == "bfloat16"
    with torch.autocast(device.type, enabled=in_bfloat16):
        logits_BTV = model(ids_BT[:, :-1], use_cache=False).logits
    logprobs_BTV = logits_BTV.float().log_softmax(-1)
    logprobs_BT = logprobs_BTV.gather(2, ids_BT[:, 1:, None])[..., 0]
    ratio_BT = (logprobs_BT - old_logprobs_BT).exp()
    entropy_BT = -(logprobs_BTV.exp() * logprobs_BTV).sum(-1)
    clipped_BT = ratio_BT.clamp(1 - _PAPER.clip, 1 + _PAPER.clip)
    gain_BT = torch.minimum(ratio_BT * advantages_B1, clipped_BT * advantages_B1)
    loss = -(weights_BT * (gain_BT + _PAPER.entropy_bonus * entropy_BT)).sum()
    loss.backward()


def _padded_flops(shape: Shape, batches: list[Batch]) -> float:
    """The FLOPs of the peer's step, which has logits for every token of its padded rows."""
    total = 0.0
    for batch in batches:
        for lengths in batched(sorted(map(_length, batch.samples)), _PEER_PASS_SIZE, strict=False):
            total += len(lengths) * shape.training_flops(1, [max(lengths) - 1])
    return total


def count_tokens(batches: list[Batch]) -> int:
    return sum(_length(sample) for batch in batches for sample in batch.samples)


def _length(sample: Sample) -> int:
    return len(sample.prompt) + len(sample.tokens)


def best_matmul_rate() -> float:
    """The FLOP/s of the fastest of a few large matrix products."""
    square = torch.ones(_MATRIX_SIDE, _MATRIX_SIDE, dtype=torch_dtype(CPU_PRECISION))
    times = []
    for _ in range(8):
        start = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - start)
    return 2 * _MATRIX_SIDE**3 / min(times)
