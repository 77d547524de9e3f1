"""The learner with LoRA of rank 16 beside training in full: its pace, its peak memory and its checkpoint."""

import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import torch

from bench.learner import learner_step, paper_batches, start_lone_rank
from bench.timing import CPU_PRECISION, SMALL_MODEL, Measurement, compare, peak_gb, use_one_core
from engine.config import Config, LearnerSettings
from engine.learning.checkpoint import CheckpointWriter
from engine.learning.groups import new_host_group
from engine.learning.trainer import Trainer
from engine.messages import LearnerSetup, Update
from engine.model.folder import fetch, locate_whole
from engine.model.loading import load_model

_LORA_RANK = 16


def run() -> Iterator[Measurement]:
    """Measures each side in a process of its own, so that its peak memory is its own."""
    use_one_core()
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(max_workers=1, mp_context=spawn) as lora,
        ProcessPoolExecutor(max_workers=1, mp_context=spawn) as full,
    ):
        pace = compare(
            "lora",
            "tokens/s",
            ours=lambda: lora.submit(_step, lora_rank=_LORA_RANK).result(),
            baseline=lambda: full.submit(_step, lora_rank=0).result(),
            rounds=3,
        )
        pace.peak_gb = None  # It is this process's, which does none of the work.
        yield pace
        yield Measurement(
            "lora-memory",
            "GB at the peak",
            ours=lora.submit(peak_gb).result(),
            baseline=full.submit(peak_gb).result(),
        )
        yield Measurement(
            "lora-checkpoint",
            "MB",
            ours=lora.submit(_checkpoint_mb, lora_rank=_LORA_RANK).result(),
            baseline=full.submit(_checkpoint_mb, lora_rank=0).result(),
        )


def _config(lora_rank: int) -> Config:
    settings = LearnerSettings(lora_rank=lora_rank, micro_batch_tokens=768, recompute=False)
    return Config(str(fetch(SMALL_MODEL)), precision=CPU_PRECISION, learner=settings)


@cache
def _trainer(lora_rank: int) -> Trainer:
    """This process's one trainer."""
    start_lone_rank("gloo")
    config = _config(lora_rank)
    return Trainer(load_model(config.model, "auto"), config, torch.device("cpu"))


def _step(lora_rank: int) -> float:
    step = learner_step(_trainer(lora_rank), paper_batches(size=4, shrink=16), Update())
    return step()


def _checkpoint_mb(lora_rank: int) -> float:
    config = _config(lora_rank)
    model = locate_whole(config.model)
    with tempfile.TemporaryDirectory() as folder:
        setup = LearnerSetup(config, model, snapshots=folder, checkpoints=folder, check_tokens=[1, 2])
        writer = CheckpointWriter(_trainer(lora_rank), setup, report=lambda _: None, group=new_host_group())
        writer.save(version=1, background=False)
        return sum(file.stat().st_size for file in Path(folder).glob("partial-*/*")) / 1e6
