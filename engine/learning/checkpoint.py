"""Writes and reads the learner's state with torch.distributed.checkpoint, on any number of ranks."""

import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from threading import Thread

import msgspec
import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save, save

from engine.errors import AzrError
from engine.learning.groups import from_first_rank
from engine.learning.publishing import PolicyWriter
from engine.learning.trainer import MASTER, Trainer
from engine.messages import LearnerSetup, Saved
from engine.model.files import ORIGINAL, OriginalModel
from engine.model.loading import torch_dtype
from engine.model.names import FileLayout
from engine.support.folders import FollowedFolder


class CheckpointWriter:
    """Writes the trainer's checkpoints. Each counts only once the engine has renamed its folder.

    `group` must be its own, since it is used while the next step trains.
    """

    def __init__(
        self,
        trainer: Trainer,
        setup: LearnerSetup,
        report: Callable[[Saved], None],
        group: dist.ProcessGroup,
    ) -> None:
        self._trainer = trainer
        self._revision = setup.model.revision
        self._original = Path(setup.model.folder)
        self._layout = None if trainer.adapter else FileLayout.read(self._original)
        self._dtype = torch_dtype(setup.config.dtype)
        self._report = report
        self._group = group
        self._settings = setup.config.checkpoint
        self._run = FollowedFolder(Path(setup.checkpoints).parent)
        self._name = Path(setup.checkpoints).name
        self._latest = setup.version
        self._latest_time = time.monotonic()
        self._files = PolicyWriter.of(trainer, setup)
        self._thread: Thread | None = None

    def is_due(self, version: int) -> bool:
        """Whether enough steps or enough time have passed. The ranks' clocks may disagree."""
        is_writing = self._thread is not None and self._thread.is_alive()
        is_old = time.monotonic() - self._latest_time >= 60 * self._settings.minutes
        return version % self._settings.every == 0 or (is_old and not is_writing)

    def save(self, version: int, background: bool) -> None:
        """Saves a version, unless it is saved already. The background costs a copy in host memory."""
        if self._thread is not None:
            self._thread.join()
        if version == self._latest:
            return
        self._latest_time = time.monotonic()
        # The engine may still be removing a background write of this version that failed.
        folder = self._run.path / self._name / f"partial-{version}{'' if background else '-last'}"
        state = self._trainer.state()
        # Copying ahead would open a context on the first GPU, from every rank's writing thread.
        writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
        if background:
            writing = async_save(state, storage_writer=writer, process_group=self._group)
            assert isinstance(writing, Future)
            self._thread = Thread(target=self._finish, args=(writing.result, version, folder))
            self._thread.start()
        else:
            write = partial(save, state, storage_writer=writer, process_group=self._group)
            self._finish(write, version, folder)

    def _finish(self, write: Callable[[], object], version: int, folder: Path) -> None:
        """Sees the state written, adds the policy's files, and reports how that went."""
        cause = None
        try:
            write()
            if dist.get_rank() == 0:  # Reading the weights back takes nothing from the GPUs.
                self._write_policy(folder)
        except (CheckpointException, SafetensorError, OSError) as error:
            cause = _cause(error)
        if from_first_rank(cause, self._group) is None:
            self._latest = version
        self._report(Saved(version, str(folder), error=cause))

    def _write_policy(self, folder: Path) -> None:
        tensors = read_weights(folder, self._dtype)
        if self._layout:
            tensors = self._layout.whole(tensors, lambda: self._original)
            original = OriginalModel(self._layout.index, self._revision)
            (folder / ORIGINAL).write_bytes(msgspec.json.encode(original))
        self._files.write(tensors, folder)


def restore(trainer: Trainer, checkpoint: str, group: dist.ProcessGroup) -> None:
    """Reads a checkpoint into the trainer, however many ranks wrote it."""
    try:
        load(trainer.state(), checkpoint_id=checkpoint, process_group=group)
    except CheckpointException as error:
        has_others = len(list(Path(checkpoint).parent.glob("step-*"))) > 1
        advice = "Move it away to resume from the one before." if has_others else "Put back a copy of it."
        raise AzrError(f"Cannot read {checkpoint}: {_cause(error)}. {advice}") from None


def read_weights(checkpoint: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    """A checkpoint's master weights, whole, in one process."""
    stored = FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(entry.size, dtype=dtype)
        for key, entry in stored.items()
        if key.endswith(MASTER) and isinstance(entry, TensorStorageMetadata)
    }
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        load(state, checkpoint_id=checkpoint, no_dist=True)
    return {key.removesuffix(MASTER): tensor for key, tensor in state.items()}


def _cause(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error, _ = next(iter(error.failures.values()))
    return str(error).partition("\n")[0].rstrip(".")
