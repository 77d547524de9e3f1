"""A run's directory, for the one process that may write to it."""

import fcntl
import json
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine.config import Config
from engine.config_file import render, values
from engine.errors import AzrError
from engine.model.files import copy_tokenizer
from engine.selfplay.batches import Outcome
from engine.selfplay.buffer import Buffers
from engine.selfplay.seeding import SEEDING, Seeded
from engine.selfplay.task import Task
from engine.store import compatibility, database, rows
from engine.store.checkpoints import Checkpoints

_LOCK = "lock"


class RunDir:
    """Made by `open_run`. The database may be ahead of the last checkpoint, but is never behind it."""

    def __init__(self, path: Path, config: Config) -> None:
        self.path = path.resolve()
        self._config = config
        self.logs = self.path / "logs"
        self.scratch = self.path / "scratch"
        self.checkpoints = Checkpoints(self.path)
        self._text_from = SEEDING  # Steps before it are known to have lost their text.
        database.create(self.path)
        stored = database.read_settings(self.path) if self._seeded() else {}
        self.changes = compatibility.changes(path, stored, values(config))
        if not self.version and any(self.checkpoints.model.glob("*.safetensors")):
            raise AzrError(
                f"{path} has a trained model but no checkpoint to resume. Choose another --run-dir."
            )

    @property
    def version(self) -> int:
        """The steps that the last checkpoint holds."""
        return max(self.checkpoints.versions(), default=0)

    def prepare(self, model: Path, needed: int, asked: Config) -> None:
        """Readies the folder for training.

        `needed` is the most bytes that the run's weights will take up. `asked` is the config before it was
        fitted to this hardware, which is the one to resume from on any other.
        """
        shutil.rmtree(self.scratch, ignore_errors=True)
        for folder in (self.logs, self.scratch, self.checkpoints.folder):
            folder.mkdir(exist_ok=True)
        if not self.version:
            copy_tokenizer(model, self.checkpoints.model)
        self.checkpoints.tidy()
        check_room(self.path, needed)
        database.write_settings(self.path, values(self._config))
        heading = f"# This run last started with precision = {json.dumps(self._config.dtype)}.\n\n"
        (self.scratch / "config.toml").write_text(heading + render(asked), encoding="utf-8")
        (self.scratch / "config.toml").replace(self.path / "config.toml")

    def roll_back(self, kinds: Iterable[str]) -> Buffers | None:
        """Goes back to the last checkpoint, and gives its buffers. None: they have yet to be seeded."""
        self.checkpoints.tidy()
        seeded = self._seeded()
        version = self.version
        kinds = list(kinds)
        database.roll_back(self.path, version)
        if not seeded:
            return None
        tasks: dict[int, dict[str, list[Task]]] = defaultdict(lambda: {kind: [] for kind in kinds})
        for row in database.select(self.path, "SELECT * FROM tasks WHERE new ORDER BY step, kind, episode"):
            tasks[row["step"]].setdefault(row["kind"], []).append(rows.read_task(row))
        buffers = Buffers(self._config, tasks[SEEDING])
        for step in range(version):
            buffers.take_pools(step)
            for kind in kinds:
                buffers.commit(step, kind, tasks[step][kind])
        return buffers

    def record(
        self,
        played: Outcome | Seeded,
        rollouts: Sequence[rows.RolloutRow],
        flags: Sequence[database.Row],
        summary: dict[str, Any] | None = None,
    ) -> None:
        step = played.step if isinstance(played, Outcome) else SEEDING
        steps = [(step, json.dumps(summary))] if summary else []
        tables: dict[str, Sequence[database.Row]] = {
            "steps": steps,
            "tasks": list(rows.task_rows(played)),
            "rollouts": rollouts,
            "flags": flags,
        }
        forget = None
        kept = self._config.checkpoint.text_steps
        if kept is not None:
            forget = range(min(self._text_from, step), step + 1 - kept)
            self._text_from = max(SEEDING, forget.stop)
        database.insert(self.path, tables, forget)

    def record_evaluation(self, step: int, scores: Sequence[dict[str, Any]]) -> None:
        database.insert(self.path, {"evaluations": [(step, s["suite"], json.dumps(s)) for s in scores]})

    def has_evaluation(self, version: int) -> bool:
        return bool(database.select(self.path, "SELECT 1 FROM evaluations WHERE step = ?", version - 1))

    def _seeded(self) -> bool:
        query = "SELECT 1 FROM tasks UNION ALL SELECT 1 FROM rollouts LIMIT 1"
        return bool(database.select(self.path, query))


def check_room(run: Path, needed: int) -> int:
    """Returns the bytes that are free, or that the run's weights hold already."""
    held = sum(file.stat().st_size for file in (*run.glob("checkpoints/*/*"), *run.glob("model/*")))
    room = held + shutil.disk_usage(next(p for p in (run, *run.resolve().parents) if p.is_dir())).free
    if room < needed:
        raise AzrError(
            f"The run needs {needed / 1e9:.3g} GB in {run}, but there is room for {room / 1e9:.3g}. "
            "Free some, lower checkpoint.keep, or choose another --run-dir."
        )
    return room


@contextmanager
def open_run(path: Path, config: Config) -> Iterator[RunDir]:
    """Opens a run to resume, or makes a new one. Refuses a second writer, and a folder of other things."""
    path.mkdir(parents=True, exist_ok=True)
    if not (path / database.NAME).exists() and any(entry.name != _LOCK for entry in path.iterdir()):
        raise AzrError(
            f"{path} is neither empty nor a run, and azr overwrites nothing. Choose another --run-dir."
        )
    with (path / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AzrError(
                f"Another azr is training in {path}. Stop it, or choose another --run-dir."
            ) from None
        directory = RunDir(path, config)
        try:
            yield directory
        finally:
            shutil.rmtree(directory.scratch, ignore_errors=True)
