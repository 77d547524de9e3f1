"""Where published weights wait for the samplers: in shared memory if there is room, else on disk."""

import hashlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.config import Config
from engine.model.memory import snapshot_bytes
from engine.model.shape import Shape

_SHARED_MEMORY = Path("/dev/shm")
# Removes the folder once the engine's end of its input closes, however the engine ends.
_JANITOR = 'trap "" INT TERM HUP; read _; rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }'


def snapshots_bytes(config: Config, shape: Shape) -> int:
    """The learner may be max_lag + 1 versions ahead of the one being served."""
    return (config.max_lag + 2) * snapshot_bytes(shape, config)


def fit_in_memory(config: Config, shape: Shape) -> bool:
    """A server that reads files, and that azr did not start, may be on another node."""
    if (config.sampler.urls and config.sampler.sync == "file") or not _SHARED_MEMORY.is_dir():
        return False
    return shutil.disk_usage(_SHARED_MEMORY).free > snapshots_bytes(config, shape)


@contextmanager
def open_snapshots(scratch: Path, in_memory: bool) -> Iterator[Path]:
    if not in_memory:
        yield scratch
        return
    prefix = f"azr-{hashlib.sha256(bytes(scratch)).hexdigest()[:12]}-"
    for stale in _SHARED_MEMORY.glob(f"{prefix}*"):  # of this run, if its janitor was killed too
        shutil.rmtree(stale, ignore_errors=True)
    folder = tempfile.mkdtemp(prefix=prefix, dir=_SHARED_MEMORY)
    command = ["/bin/sh", "-c", _JANITOR, "sh", folder]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield Path(folder)
