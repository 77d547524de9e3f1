"""Where published weights wait for the samplers: in shared memory if there is room, else on disk."""

import hashlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import trio

from engine.config import Config
from engine.messages import Weights
from engine.model.memory import snapshot_bytes
from engine.model.shape import Shape
from engine.support import log

_SHARED_MEMORY = Path("/dev/shm")
# Removes the folder once the engine's end of its input closes, however the engine ends.
_JANITOR = 'trap "" INT TERM HUP; read _; rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }'


def snapshots_bytes(config: Config, shape: Shape) -> int:
    """The most that snapshots take. The learner may be max_lag + 1 versions ahead of the one served."""
    return (config.max_lag + 2) * snapshot_bytes(shape, config)


def fit_in_memory(config: Config, shape: Shape) -> bool:
    """Whether snapshots can go to shared memory."""
    # A server that reads files, and that azr did not start, may be on another node.
    read_from_afar = config.sampler.urls and config.sampler.sync == "file"
    if read_from_afar or not _SHARED_MEMORY.is_dir():
        return False
    return shutil.disk_usage(_SHARED_MEMORY).free > snapshots_bytes(config, shape)


class Snapshots:
    """The folder of published versions. Each is deleted once the samplers have moved on from it."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        """The learner goes over to `scratch` once `folder` is full."""
        self.folder = folder
        self._scratch = scratch
        self.in_use = folder
        self.in_service: Weights | None = None

    async def now_serving(self, weights: Weights) -> None:
        """Deletes the version that was in service."""
        previous = self.in_service
        self.in_service = weights
        if self.in_use != self._scratch and Path(weights.folder).parent != self.folder:
            self.in_use = self._scratch
            log.warning(
                "shared memory is full, so weights now go through the disk", folder=str(_SHARED_MEMORY)
            )
        if previous:
            await trio.to_thread.run_sync(partial(shutil.rmtree, previous.folder, ignore_errors=True))

    async def keep_only(self, weights: Weights) -> None:
        """Deletes every other version, such as those that a dead learner had published ahead."""
        self.in_service = weights
        for path in {*self.folder.glob("version-*"), *self._scratch.glob("version-*")}:
            if path != Path(weights.folder):
                await trio.to_thread.run_sync(shutil.rmtree, path)


@contextmanager
def open_snapshots(scratch: Path, in_memory: bool) -> Iterator[Snapshots]:
    """Yields the folder for snapshots: a new one in shared memory, or else `scratch`."""
    if not in_memory:
        yield Snapshots(scratch, scratch)
        return
    prefix = f"azr-{hashlib.sha256(bytes(scratch)).hexdigest()[:12]}-"
    for stale in _SHARED_MEMORY.glob(f"{prefix}*"):  # of this run, if its janitor was killed too
        shutil.rmtree(stale, ignore_errors=True)
    folder = tempfile.mkdtemp(prefix=prefix, dir=_SHARED_MEMORY)
    command = ["/bin/sh", "-c", _JANITOR, "sh", folder]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield Snapshots(Path(folder), scratch)
