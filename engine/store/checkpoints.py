"""The run's checkpoints and its model folder. A checkpoint is whole as soon as it has its name."""

import os
import shutil
from pathlib import Path

from engine.errors import AzrError
from engine.messages import Saved
from engine.model.files import POLICY_FILES


class Checkpoints:
    """A run's checkpoints.

    `checkpoints/step-N` holds the learner's state after N steps, and `model/` the latest one's weights.
    """

    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"
        self.model = run / "model"

    def versions(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def path(self, version: int) -> Path:
        return self.folder / f"step-{version}"

    def commit(self, saved: Saved, keep: int) -> None:
        """Gives its name to a checkpoint that the learner has written, and drops all but the last `keep`."""
        if saved.error:
            free = shutil.disk_usage(self.folder).free
            shutil.rmtree(saved.folder, ignore_errors=True)
            cause = "the disk is full" if free < 1 << 20 else saved.error
            raise AzrError(
                f"Cannot write the checkpoint of step {saved.version} in {self.folder}: {cause}. "
                "Earlier checkpoints are whole, and the same command resumes."
            )
        _flush(*_policy_files(Path(saved.folder)), Path(saved.folder))
        Path(saved.folder).rename(self.path(saved.version))
        _flush(self.folder)
        self._move_weights()
        for version in self.versions()[:-keep]:
            # Renamed first, so that a kill leaves no half of a checkpoint under its name.
            doomed = self.path(version).rename(self.folder / f"partial-old-{version}")
            shutil.rmtree(doomed)

    def tidy(self) -> None:
        """Finishes or removes what a killed run left half done."""
        for partial in self.folder.glob("partial-*"):
            shutil.rmtree(partial)
        self._move_weights()

    def _move_weights(self) -> None:
        for version in self.versions():
            for file in _policy_files(self.path(version)):
                file.replace(self.model / file.name)


def _policy_files(folder: Path) -> list[Path]:
    return [folder / name for name in POLICY_FILES if (folder / name).exists()]


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
