"""The learner beside a padded transformers loop with full logits, on the paper's mix of lengths."""

import time
from collections.abc import Callable, Iterator
from random import Random
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from bench.timing import CPU_PRECISION, SMALL_MODEL, Result, growth_gb, take_turns, use_one_core, versus
from engine.config import Config, LearnerSettings, SelfPlay
from engine.learning.trainer import Trainer
from engine.messages import Batch, Sample, Update
from engine.model.folder import fetch
from engine.model.loading import load_model, torch_dtype
from engine.planning.costs import Workload

_SHRINK = 16


def run() -> Iterator[Result]:
    use_one_core()
    dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    folder = str(fetch(SMALL_MODEL))
    device = torch.device("cpu")
    dtype = torch_dtype(CPU_PRECISION)
    batches = paper_batches(4, _SHRINK)
    settings = LearnerSettings(micro_batch_tokens=768, recompute=False)
    config = Config(folder, precision=CPU_PRECISION, learner=settings)
    trainer = Trainer(load_model(folder, "auto", 1024), config, device)
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    update = Update()
    sides = {"ours": stepper(trainer, batches, update), "peer": padded(plain, batches, 4)}
    ours, peer = take_turns(sides, 2).values()
    mfu = median(ours.rates) * update.flops / update.tokens / _matmul_peak(dtype)
    yield versus("learner", "tokens/s", ours, peer, f"MFU {mfu:.0%} of this core's best matmul")
    ours_gb, peer_gb = map(growth_gb, sides.values())
    # Both sides also allocate their fp32 gradients in a step.
    gradients = 4 * plain.num_parameters() / 1e9
    yield Result("learner-memory", "GB beyond gradients", ours_gb - gradients, peer_gb - gradients)


def paper_batches(size: int, shrink: int) -> list[Batch]:
    rng = Random(0)
    workload = Workload()
    play = SelfPlay()

    def sample(batch: str) -> Sample:
        sizes = workload.prompt(batch), min(workload.response(batch, rng), play.max_response_tokens)
        prompt, tokens = (rng.choices(range(100, 40_000), k=max(2, count // shrink)) for count in sizes)
        return Sample(prompt, tokens, [-10.0] * len(tokens), rng.gauss(0, 1), 1 / size)

    names = [f"{kind}/{role}" for kind in play.kinds for role in ("propose", "solve")]
    return [Batch(name, [sample(name) for _ in range(size)], last=name == names[-1]) for name in names]


def stepper(trainer: Trainer, batches: list[Batch], update: Update) -> Callable[[], int]:
    def step() -> int:
        for batch in batches:
            trainer.accumulate(batch, update)
        trainer.step()
        return _tokens(batches)

    return step


def padded(model: Any, batches: list[Batch], width: int) -> Callable[[], int]:
    """The same objective, on `width` samples of like length at a time, padded on the right."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    device = model.device

    def pad(rows: list[list[Any]]) -> torch.Tensor:
        return pad_sequence([torch.tensor(row, device=device) for row in rows], batch_first=True)

    def step() -> int:
        for batch in batches:
            ordered = sorted(batch.samples, key=lambda sample: len(sample.prompt) + len(sample.tokens))
            for samples in (ordered[start : start + width] for start in range(0, len(ordered), width)):
                ids = pad([s.prompt + s.tokens for s in samples])
                old = pad([[0.0] * (len(s.prompt) - 1) + s.logprobs for s in samples])
                weights = pad(
                    [
                        [0.0] * (len(s.prompt) - 1) + [s.weight / len(s.tokens)] * len(s.tokens)
                        for s in samples
                    ]
                )
                gains = pad([[s.advantage] for s in samples])
                with torch.autocast(
                    device.type, enabled=device.type == "cuda" or CPU_PRECISION == "bfloat16"
                ):
                    logits = model(ids[:, :-1], use_cache=False).logits
                logprobs = logits.float().log_softmax(-1)
                ratio = (logprobs.gather(2, ids[:, 1:, None])[..., 0] - old).exp()
                entropy = -(logprobs.exp() * logprobs).sum(-1)
                gain = torch.minimum(ratio * gains, ratio.clamp(0.8, 1.2) * gains) + 0.001 * entropy
                (-(weights * gain).sum()).backward()
                del logits, logprobs
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        return _tokens(batches)

    return step


def _tokens(batches: list[Batch]) -> int:
    return sum(len(sample.prompt) + len(sample.tokens) for batch in batches for sample in batch.samples)


def _matmul_peak(dtype: torch.dtype) -> float:
    square = torch.ones(2048, 2048, dtype=dtype)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)
