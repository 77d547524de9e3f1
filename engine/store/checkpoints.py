"""The run's checkpoints and its model folder. A checkpoint is whole as soon as it has its name."""

import os
import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from engine.errors import AzrError
from engine.messages import Saved
from engine.model.files import POLICY_SETTINGS, POLICY_WEIGHTS, copy_tokenizer
from engine.store import checksums
from engine.store.inputs import KEPT_MODEL_FILES

_STEPS = "steps.txt"  # in the model folder: which checkpoint its weights are from


class Checkpoints:
    """A run's checkpoints.

    `checkpoints/step-N` holds the learner's state after N steps, and `model/` the latest one's weights.
    """

    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"
        self.model = run / "model"
        self._kept_model_files = run / KEPT_MODEL_FILES

    def versions(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def path(self, version: int) -> Path:
        return self.folder / f"step-{version}"

    def model_version(self) -> int | None:
        """The steps that the model folder says it holds. In format 1 it does not say."""
        stamp = self.model / _STEPS
        text = stamp.read_text(errors="replace").strip() if stamp.exists() else ""
        return int(text) if text.isdecimal() else None

    def has_model(self) -> bool:
        return bool(_existing(self.model, POLICY_WEIGHTS))

    def commit(self, saved: Saved, keep: int) -> None:
        """Gives its name to a checkpoint that the learner has written, and drops all but the last `keep`."""
        partial = self.folder / Path(saved.folder).name  # The run may have been renamed since.
        if saved.error:
            free = shutil.disk_usage(self.folder).free
            shutil.rmtree(partial, ignore_errors=True)
            cause = "the disk is full" if free < 1 << 20 else saved.error
            raise AzrError(
                f"Cannot write the checkpoint of step {saved.version} in {self.folder}: {cause}. "
                "Earlier checkpoints are whole, and the same command resumes."
            )
        staying = [file for file in partial.iterdir() if file.name not in POLICY_WEIGHTS]
        listing = checksums.write(partial, staying)
        _flush(*_existing(partial, POLICY_SETTINGS + POLICY_WEIGHTS), listing, partial)
        partial.rename(self.path(saved.version))
        _flush(self.folder)
        self.fill_model(self.path(saved.version), saved.version)
        for version in self.versions()[:-keep]:
            # Renamed first, so that a kill leaves no half of a checkpoint under its name.
            doomed = self.path(version).rename(self.folder / f"partial-old-{version}")
            shutil.rmtree(doomed)

    def tidy(self) -> None:
        """Finishes or removes what a killed run left half done."""
        for partial in self.folder.glob("partial-*"):
            shutil.rmtree(partial)
        for version in self.versions():
            if _existing(self.path(version), POLICY_WEIGHTS):
                self.fill_model(self.path(version), version)

    def fill_model(self, source: Path, version: int) -> None:
        """Moves the policy's weights from `source` into the model folder, and copies what goes with them."""
        self.model.mkdir(exist_ok=True)
        (self.model / _STEPS).unlink(missing_ok=True)
        if not (self.model / "tokenizer.json").exists():
            copy_tokenizer(self._kept_model_files, self.model)
        for file in _existing(source, POLICY_SETTINGS):
            shutil.copyfile(file, self.model / file.name)
        for file in _existing(source, POLICY_WEIGHTS):
            shutil.move(file, self.model / file.name)
        (self.model / _STEPS).write_text(f"{version}\n")

    def require_whole(self, version: int) -> None:
        """Raises if this checkpoint has changed since it was written."""
        if name := checksums.damaged_file(self.path(version)):
            others = [str(other) for other in self.versions() if other != version]
            advice = f"Try --step={others[-1]}." if others else "Put back a copy of it."
            raise AzrError(f"{self.path(version) / name} is damaged: it fails its checksum. {advice}")

    def set_aside_damaged(self) -> list[Path]:
        """Goes back to the latest checkpoint that is whole, and returns where the later ones now are.

        If none is whole it raises, and moves nothing.
        """
        damaged: dict[int, Path] = {}
        for version in reversed(self.versions()):
            name = checksums.damaged_file(self.path(version))
            if name is None:
                return [self._set_aside(later) for later in damaged]
            damaged[version] = self.path(version) / name
        if damaged:
            weights = (
                f" {self.model} still has the weights, for a new run's model." if self.has_model() else ""
            )
            raise AzrError(
                f"{next(iter(damaged.values()))} is damaged: it fails its checksum, and no earlier "
                f"checkpoint is whole. Put back a copy of it.{weights}"
            )
        return []

    def _set_aside(self, version: int) -> Path:
        """Renames a checkpoint, and puts the model folder inside it if that has its weights."""
        names = (self.folder / f"damaged-{version}-{number}" for number in count(1))
        aside = self.path(version).rename(next(name for name in names if not name.exists()))
        if self.model_version() == version:
            shutil.move(self.model, aside / self.model.name)
        return aside


def _existing(folder: Path, names: Sequence[str]) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
