"""A learner rank. It trains on each batch as it arrives, and rank 0 publishes a version after each step."""

import time
from itertools import count
from pathlib import Path
from threading import Thread

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from engine.learning.trainer import Trainer
from engine.link import Port, serve
from engine.messages import Batch, LearnerSetup, Update, Weights
from engine.model import compute_dtype, load_model, pick_device


def main(setup: LearnerSetup, port: Port[Batch]) -> None:
    config, device = setup.config, pick_device()
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{setup.scratch}/learner",
        rank=setup.rank,
        world_size=config.learner.ranks,
    )
    model = load_model(setup.model, "auto", config.selfplay.longest)
    trainer = Trainer(model, config.learner, config.selfplay.temperature, device, compute_dtype(device))

    def publish(snapshot: dict[str, torch.Tensor], version: int, update: Update) -> None:
        folder = Path(setup.scratch) / f"version-{version}"
        folder.mkdir(parents=True)
        save_file(snapshot, folder / "model.safetensors", metadata={"format": "pt"})
        fingerprints = {name: fingerprint(tensor) for name, tensor in snapshot.items()}
        port.send((Weights(version, str(folder), fingerprints), update))

    update, writer = Update(), None
    for version in count():
        # All ranks gather between steps, and only the write overlaps training: collectives never interleave.
        if writer is not None:
            writer.join()
        snapshot = trainer.snapshot()
        if setup.rank == 0:
            writer = Thread(target=publish, args=(snapshot, version, update))
            writer.start()
        del snapshot
        update = train_step(trainer, port)


def train_step(trainer: Trainer, port: Port[Batch]) -> Update:
    update = Update()
    while True:
        batch = port.inbox.get()
        start = time.perf_counter()
        update.fits[batch.name], tokens = trainer.accumulate(batch)
        update.tokens += tokens
        if batch.last:
            update.grad_norm = trainer.step()
        update.busy_seconds += time.perf_counter() - start
        if batch.last:
            return update


def fingerprint(tensor: torch.Tensor) -> int:
    """A wrapping sum of the tensor's bits, taken in the widest words that divide it."""
    words = tensor.flatten().view(torch.int16 if tensor.numel() % 4 else torch.int64)
    return int(words.sum())


if __name__ == "__main__":
    serve(main, LearnerSetup, Batch)
