"""Writes each version of the policy as a folder, where the samplers can get it."""

import os
import shutil
import tempfile
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any, Self

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from engine.errors import AzrError
from engine.learning.groups import from_first_rank, new_host_group
from engine.learning.trainer import Trainer
from engine.messages import CheckText, LearnerSetup, Published, Update, Weights
from engine.model import files as model_files
from engine.model import lora
from engine.model.names import FileLayout
from engine.support.folders import FollowedFolder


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
            "inference_mode": True,
        }
        return cls(settings, adapter=True)

    def write(self, tensors: dict[str, Tensor], folder: Path, part: int = 0) -> None:
        """Writes all of the weights, or one part of a whole model. The first part has the settings."""
        if self.adapter:
            tensors = {lora.name_in_file(name): tensor for name, tensor in tensors.items()}
            settings_file = model_files.ADAPTER_CONFIG
            weights_file = model_files.ADAPTER_WEIGHTS
        else:
            settings_file = model_files.CONFIG
            weights_file = f"model-{part}.safetensors" if part else model_files.WEIGHTS
        if not part:
            model_files.write_json(folder / settings_file, self.settings)
        file = folder / weights_file
        file.touch()
        mode = file.stat().st_mode  # as the umask has it, which safetensors ignores
        save_file(tensors, file, metadata={"format": "pt"})
        file.chmod(mode)


class Publisher:
    """Publishes the trainer's versions. Each rank on the engine's node copies and writes a part, all at once.

    Ranks gather between steps, and only the write overlaps training, so GPU collectives never interleave.
    """

    def __init__(self, trainer: Trainer, setup: LearnerSetup, report: Callable[[Published], None]) -> None:
        self._trainer = trainer
        self._setup = setup
        self._report = report
        self._files = PolicyWriter.of(trainer, setup)
        # SGLang knows tensors as the model's files have them, and the built-in sampler as the model does.
        renames = setup.config.sampler.backend == "sglang" and not trainer.adapter
        self._layout = FileLayout.read(Path(setup.model.folder)) if renames else None
        self._group = new_host_group()
        local_ranks: int = from_first_rank(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), self._group)
        self._writers = 1 if trainer.adapter else local_ranks  # An adapter is one file.
        # Where versions go: the first that is not full. Only rank 0 makes their folders.
        parents = dict.fromkeys(filter(None, [setup.snapshots, setup.scratch]))
        self._parents = [] if dist.get_rank() else [FollowedFolder(Path(parent)) for parent in parents]
        self._thread: Thread | None = None

    def publish(self, version: int, update: Update) -> None:
        self.wait()
        check = self._trainer.score(self._setup.check_tokens)
        part = self._trainer.snapshot(self._writers)
        self._thread = Thread(target=self._write, args=(part, version, check, update))
        self._thread.start()

    def wait(self) -> None:
        """Waits until the latest version is written."""
        if self._thread is not None:
            self._thread.join()

    def _write(self, part: dict[str, Tensor], version: int, check: CheckText, update: Update) -> None:
        if self._layout:
            part = self._layout.stored(part)
        while True:
            made = None if dist.get_rank() else _new_folder(version, self._parents[0].path)
            folder: Path = from_first_rank(made, self._group)
            errors = [error for error in self._from_all(self._write_part(part, folder)) if error]
            if not errors:
                break
            if dist.get_rank() == 0:
                self._give_up_on(folder, errors[0])
        of_all_parts = dict(ChainMap(*self._from_all(fingerprints(part))))
        self._report(
            Published(Weights(version, str(folder), of_all_parts, self._files.adapter, check), update)
        )

    def _give_up_on(self, folder: Path, error: str) -> None:
        """Removes a version that could not be written. Unless its place was only renamed, that is full."""
        parent = self._parents[0].path
        shutil.rmtree(parent / folder.name, ignore_errors=True)
        if parent == folder.parent:
            del self._parents[0]
        if not self._parents:
            raise AzrError(f"Cannot write {folder}: {error}")

    def _write_part(self, part: dict[str, Tensor], folder: Path) -> str | None:
        """Writes this rank's part, if it has one, and returns what went wrong."""
        try:
            if part:
                self._files.write(part, folder, dist.get_rank())
        except (OSError, SafetensorError) as error:
            return str(error)
        return None

    def _from_all(self, value: object) -> list[Any]:
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, value, self._group)
        return by_rank


def _new_folder(version: int, parent: Path) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"version-{version}-", dir=parent))
    folder.chmod(0o755)  # Who may read it is up to the parent folder: a server may be another user's.
    return folder


def fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """A wrapping sum of each tensor's bits, taken in the widest words that divide it."""
    return {
        name: int(tensor.flatten().view(torch.int16 if tensor.numel() % 4 else torch.int64).sum())
        for name, tensor in tensors.items()
    }
