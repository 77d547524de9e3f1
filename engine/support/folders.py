"""Keeps hold of a folder that its user may rename."""

import os
import weakref
from pathlib import Path

from engine.errors import AzrError


class FollowedFolder:
    """A folder that is found again after it, or one above it, has been renamed."""

    def __init__(self, path: Path) -> None:
        self.first_path = path.resolve()
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def path(self) -> Path:
        """Where it is now."""
        link = Path(f"/proc/self/fd/{self._descriptor}")
        # A second look, since it may be renamed between finding it and checking that it is there.
        for _ in range(2):
            path = link.readlink()
            if path.is_dir():
                return path
        raise AzrError(f"{self.first_path} has been deleted, or moved to another file system.")
