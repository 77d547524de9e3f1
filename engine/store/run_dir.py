"""The files of a run."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from engine.config import Config
from engine.config_file import render
from engine.errors import AzrError
from engine.messages import Weights
from engine.selfplay.batches import Outcome
from engine.selfplay.buffer import Buffer
from engine.store import database, rows

_MODEL_FILES = ("*token*", "generation_config.json", "*.jinja", "vocab.json", "merges.txt")


class RunDir:
    """A new run's directory. `model/` is always a whole Hugging Face folder, with the last version served."""

    def __init__(self, path: Path, config: Config, model: Path) -> None:
        self._path = path.resolve()
        self.logs, self.scratch = self._path / "logs", self._path / "scratch"
        self._path.mkdir(parents=True, exist_ok=True)
        if any(self._path.iterdir()):
            raise AzrError(f"{path} is not empty, and azr overwrites nothing. Choose another --run-dir.")
        for folder in (self.logs, self.scratch, self._path / "model"):
            folder.mkdir()
        (self._path / "config.toml").write_text(render(config), encoding="utf-8")
        database.create(self._path)
        for file in (file for pattern in _MODEL_FILES for file in model.glob(pattern) if file.is_file()):
            shutil.copyfile(file, self._path / "model" / file.name)
        settings = json.loads((model / "config.json").read_bytes())
        settings.pop("torch_dtype", None)
        (self._path / "model/config.json").write_text(json.dumps(settings | {"dtype": "bfloat16"}, indent=2))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def keep(self, weights: Weights) -> None:
        """Makes a version, which the samplers have finished loading, the run's model."""
        folder = Path(weights.folder)
        (folder / "model.safetensors").replace(self._path / "model/model.safetensors")
        folder.rmdir()

    def record_seeds(self, buffers: Mapping[str, Buffer]) -> None:
        tasks = [
            rows.task_row(rows.SEEDING, kind, index, task, True, None)
            for kind, buffer in buffers.items()
            for index, task in enumerate(buffer.tasks)
        ]
        database.insert(self._path, {"tasks": tasks})

    def record(self, outcome: Outcome, summary: dict[str, Any]) -> None:
        self.keep(outcome.weights)
        tables: dict[str, list[rows.Row]] = {
            "steps": [(outcome.step, json.dumps(summary))],
            "tasks": list(rows.task_rows(outcome)),
            "rollouts": list(rows.rollout_rows(outcome)),
        }
        database.insert(self._path, tables)
