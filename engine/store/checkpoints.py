"""The run's checkpoints and its model folder. A checkpoint is whole as soon as it has its name."""

import json
import os
import shutil
from pathlib import Path

from engine.errors import AzrError
from engine.messages import Saved

WEIGHTS = "model.safetensors"
_MODEL_FILES = ("*token*", "generation_config.json", "*.jinja", "vocab.json", "merges.txt")


class Checkpoints:
    """`checkpoints/step-N` holds the learner's state after N steps, and `model/` the latest one's weights."""

    def __init__(self, run: Path) -> None:
        self.folder, self.model = run / "checkpoints", run / "model"

    def versions(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def path(self, version: int) -> Path:
        return self.folder / f"step-{version}"

    def commit(self, saved: Saved, keep: int) -> None:
        if saved.error:
            free = shutil.disk_usage(self.folder).free
            shutil.rmtree(saved.folder, ignore_errors=True)
            cause = "the disk is full" if free < 1 << 20 else saved.error
            raise AzrError(
                f"Cannot write the checkpoint of step {saved.version} in {self.folder}: {cause}. "
                "Earlier checkpoints are whole, and the same command resumes."
            )
        _flush(Path(saved.folder) / WEIGHTS, Path(saved.folder))
        Path(saved.folder).rename(self.path(saved.version))
        _flush(self.folder)
        self._move_weights()
        for version in self.versions()[:-keep]:
            shutil.rmtree(self.path(version).rename(self.folder / f"partial-old-{version}"))

    def tidy(self) -> None:
        """Finishes or removes what a killed run left half done."""
        for partial in self.folder.glob("partial-*"):
            shutil.rmtree(partial)
        self._move_weights()

    def _move_weights(self) -> None:
        for version in self.versions():
            if (weights := self.path(version) / WEIGHTS).exists():
                weights.replace(self.model / WEIGHTS)


def copy_model_files(source: Path, target: Path, dtype: str) -> None:
    """All of a Hugging Face folder but its weights."""
    target.mkdir(parents=True, exist_ok=True)
    for file in (file for pattern in _MODEL_FILES for file in source.glob(pattern) if file.is_file()):
        shutil.copyfile(file, target / file.name)
    settings = json.loads((source / "config.json").read_bytes())
    settings.pop("torch_dtype", None)
    (target / "config.json").write_text(json.dumps(settings | {"dtype": dtype}, indent=2))


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
