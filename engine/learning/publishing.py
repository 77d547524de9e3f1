"""Writes each version of the policy as a folder, where the samplers can get it."""

import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor

from engine.learning.trainer import Trainer
from engine.messages import CheckText, LearnerSetup, Published, Update, Weights
from engine.model import files as model_files
from engine.model import lora


@dataclass
class PolicyWriter:
    """Writes trained weights as a Hugging Face model or, if they are an `adapter`, in PEFT's format."""

    settings: dict[str, Any]  # for config.json, or for adapter_config.json
    adapter: bool = False

    @classmethod
    def of(cls, trainer: Trainer, setup: LearnerSetup) -> Self:
        if trainer.adapter is None:
            return cls(model_files.model_config(Path(setup.model.folder), setup.config.dtype))
        settings = trainer.adapter.to_dict() | {
            "base_model_name_or_path": setup.model.name,
            "revision": setup.model.revision,
            "target_modules": sorted(trainer.adapter.target_modules or ()),
            "inference_mode": True,
        }
        return cls(settings, adapter=True)

    def write(self, tensors: dict[str, Tensor], folder: Path) -> None:
        if self.adapter:
            model_files.write_json(folder / model_files.ADAPTER_CONFIG, self.settings)
            tensors = {lora.name_in_file(name): tensor for name, tensor in tensors.items()}
            file = folder / model_files.ADAPTER_WEIGHTS
        else:
            model_files.write_json(folder / model_files.CONFIG, self.settings)
            file = folder / model_files.WEIGHTS
        save_file(tensors, file, metadata={"format": "pt"})

    def write_version(
        self, tensors: dict[str, Tensor], version: int, parent: Path, check: CheckText | None = None
    ) -> Weights:
        """Writes them to a new folder in `parent`."""
        folder = Path(tempfile.mkdtemp(prefix=f"version-{version}-", dir=parent))
        folder.chmod(0o755)  # Who may read it is up to the parent folder: a server may be another user's.
        self.write(tensors, folder)
        return Weights(version, str(folder), _fingerprints(tensors), self.adapter, check)


class Publisher:
    """Publishes the trainer's versions.

    All ranks gather between steps, and only the write overlaps training, so collectives never interleave.
    `snapshot` is the latest version's weights on rank 0, until the next version overwrites them.
    """

    def __init__(self, trainer: Trainer, setup: LearnerSetup, report: Callable[[Published], None]) -> None:
        self._trainer = trainer
        self._setup = setup
        self._report = report
        self._files = PolicyWriter.of(trainer, setup)
        self._thread: Thread | None = None
        self._copier: ThreadPoolExecutor | None = None
        self.snapshot: dict[str, Tensor] = {}

    def publish(self, version: int, update: Update) -> None:
        self.wait()
        check = self._trainer.score(self._setup.check_tokens)
        self.snapshot = self._trainer.snapshot()

        def write() -> None:
            weights = self._files.write_version(self.snapshot, version, Path(self._setup.snapshots), check)
            self._report(Published(weights, update))

        if self.snapshot:
            self._thread = Thread(target=write)
            self._thread.start()

    def copy_snapshot(self) -> Future[dict[str, Tensor]]:
        """Starts a copy of `snapshot` in host memory, so that the next version waits for no disk."""
        self._copier = self._copier or ThreadPoolExecutor(max_workers=1)
        return self._copier.submit(_cloned, self.snapshot)

    def wait(self) -> None:
        """Waits until the latest version is written, and every copy of it is made."""
        if self._thread is not None:
            self._thread.join()
        if self._copier is not None:
            self._copier.shutdown()
            self._copier = None


def _cloned(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """A wrapping sum of each tensor's bits, taken in the widest words that divide it."""
    return {
        name: int(tensor.flatten().view(torch.int16 if tensor.numel() % 4 else torch.int64).sum())
        for name, tensor in tensors.items()
    }
