"""What a run was made from, besides its settings: kept, so that a resume can tell if it has changed."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from engine.errors import AzrError
from engine.model.files import copy_tokenizer

FOLDER = "inputs"
KEPT_MODEL_FILES = f"{FOLDER}/model"
_MANIFEST = "manifest.json"


class InputFile(Struct):
    """A file that shapes a run. `content` is None if it is too large to keep."""

    origin: str  # where it was read, for messages
    digest: str
    content: bytes | None = None


class RunInputs(Struct):
    """The model's folder, and each file by its place under `inputs/`, which says nothing of its origin."""

    model: Path
    files: dict[str, InputFile]


class AcceptedChange(Struct):
    """Files that the user changed, and that have been in use from `step` on."""

    step: int
    files: list[str]


class _Manifest(Struct):
    digests: dict[str, str]
    changes: list[AcceptedChange] = []


def is_of_model(name: str) -> bool:
    return name.startswith("model/")


class KeptInputs:
    """A run's `inputs` folder. A run in format 1 gets one when it resumes."""

    def __init__(self, run: Path) -> None:
        self.folder = run / FOLDER
        self._model_files = run / KEPT_MODEL_FILES

    def exists(self) -> bool:
        return (self.folder / _MANIFEST).exists()

    def differences(self, files: Mapping[str, InputFile]) -> dict[str, str]:
        """A sentence on each file that is not as it was, by its name."""
        if not self.exists():
            return {}
        digests = self._read().digests
        found = {name: f"{name} is no longer used." for name in digests if name not in files}
        for name, file in files.items():
            if name not in digests:
                found[name] = f"{file.origin} is new."
            elif file.digest != digests[name]:
                found[name] = f"{file.origin} has changed."
        return found

    def keep(self, inputs: RunInputs, step: int) -> None:
        """Copies the inputs. Those that they replace go into `before-step-N`, and that is recorded."""
        changed = sorted(self.differences(inputs.files))
        if self.exists() and not changed:
            return
        changes = [*self._read().changes, AcceptedChange(step, changed)] if changed else []
        for name in changed:
            earlier = self.folder / f"before-step-{step}" / name
            if (self.folder / name).exists() and not earlier.exists():
                earlier.parent.mkdir(parents=True, exist_ok=True)
                (self.folder / name).rename(earlier)
        copy_tokenizer(inputs.model, self._model_files)
        for name, file in inputs.files.items():
            if file.content is not None:
                (self.folder / name).parent.mkdir(exist_ok=True)
                (self.folder / name).write_bytes(file.content)
        manifest = _Manifest({name: file.digest for name, file in inputs.files.items()}, changes)
        partial = self.folder / f"{_MANIFEST}.partial"
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        partial.replace(self.folder / _MANIFEST)

    def forget(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read(self) -> _Manifest:
        try:
            return msgspec.json.decode((self.folder / _MANIFEST).read_bytes(), type=_Manifest)
        except msgspec.DecodeError as error:
            raise AzrError(
                f"Cannot read {self.folder / _MANIFEST}: {error}. Put back a copy of it."
            ) from None
