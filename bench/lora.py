"""The learner with LoRA of rank 16 beside training in full: its pace, its peak memory and its checkpoint."""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

from bench.learner import paper_batches, stepper
from bench.timing import CPU_PRECISION, SMALL_MODEL, Result, compare, status_gb, use_one_core
from engine.config import Config, LearnerSettings
from engine.learning.checkpoint import Checkpoints
from engine.learning.trainer import Trainer
from engine.messages import LearnerSetup, Update
from engine.model.folder import fetch
from engine.model.loading import load_model

_RANK = 16


def run() -> Iterator[Result]:
    """Each side has a process to itself, so that its peak memory is its own."""
    use_one_core()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as lora, ProcessPoolExecutor(1, context) as full:

        def both(measure: Callable[[int], float]) -> tuple[float, float]:
            return lora.submit(measure, _RANK).result(), full.submit(measure, 0).result()

        pace = compare(
            "lora",
            "tokens/s",
            ours=lambda: lora.submit(_step, _RANK).result(),
            baseline=lambda: full.submit(_step, 0).result(),
            rounds=3,
        )
        pace.peak_gb = None  # It is this process's, which does none of the work.
        yield pace
        yield Result("lora-memory", "GB at the peak", *both(_peak_gb))
        yield Result("lora-checkpoint", "MB", *both(_checkpoint_mb))


def _config(rank: int) -> Config:
    settings = LearnerSettings(lora_rank=rank, micro_batch_tokens=768, recompute=False)
    return Config(str(fetch(SMALL_MODEL)), precision=CPU_PRECISION, learner=settings)


@cache
def _trainer(rank: int) -> Trainer:
    dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    config = _config(rank)
    return Trainer(load_model(config.model, "auto", 1024), config, torch.device("cpu"))


def _step(rank: int) -> int:
    return stepper(_trainer(rank), paper_batches(4, shrink=16), Update())()


def _peak_gb(_rank: int) -> float:
    return status_gb("VmHWM")


def _checkpoint_mb(rank: int) -> float:
    config = _config(rank)
    with tempfile.TemporaryDirectory() as folder:
        setup = LearnerSetup(config, config.model, snapshots=folder, checkpoints=folder, check_tokens=[])
        Checkpoints(_trainer(rank), setup, lambda _: None, dist.new_group()).save(1, background=False)
        return sum(file.stat().st_size for file in Path(folder).glob("*/*")) / 1e6
