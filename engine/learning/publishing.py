"""Puts each version where the samplers can get it."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from threading import Thread

import torch
from safetensors.torch import save_file
from torch import Tensor

from engine.learning.trainer import Trainer
from engine.messages import Published, Update, Weights


class Publisher:
    """All ranks gather between steps, and only the write overlaps training: collectives never interleave."""

    def __init__(self, trainer: Trainer, folder: str, report: Callable[[Published], None]) -> None:
        self._trainer, self._folder, self._report = trainer, folder, report
        self._writer: Thread | None = None

    def publish(self, version: int, update: Update) -> None:
        self.wait()
        if snapshot := self._trainer.snapshot():
            self._writer = Thread(
                target=lambda: self._report(Published(write_version(snapshot, version, self._folder), update))
            )
            self._writer.start()

    def wait(self) -> None:
        if self._writer is not None:
            self._writer.join()


def write_version(snapshot: dict[str, Tensor], version: int, parent: str | Path) -> Weights:
    folder = Path(tempfile.mkdtemp(prefix=f"version-{version}-", dir=parent))
    folder.chmod(0o755)  # Who may read it is up to the parent folder: a server may be another user's.
    write_model(snapshot, folder)
    return Weights(version, str(folder), _fingerprints(snapshot))


def write_model(tensors: dict[str, Tensor], folder: Path) -> None:
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """A wrapping sum of each tensor's bits, taken in the widest words that divide it."""
    return {
        name: int(tensor.flatten().view(torch.int16 if tensor.numel() % 4 else torch.int64).sum())
        for name, tensor in tensors.items()
    }
