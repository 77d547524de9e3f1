"""A run's directory, for the one process that may write to it."""

import fcntl
import json
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import asdict, astuple, replace

from engine.config import Config
from engine.config_file import render, values
from engine.errors import AzrError
from engine.evaluation.result import SuiteScore
from engine.evaluation.scores import Verdicts
from engine.model.files import copy_tokenizer
from engine.selfplay.buffer import Buffers
from engine.selfplay.seeding import SEEDING
from engine.store import compatibility, database
from engine.store.buffers import read_buffers
from engine.store.checkpoints import Checkpoints
from engine.store.records import RolloutRecord, StepSummary, TaskRecord
from engine.store.rows import Rows
from engine.store.run import START

CONFIG = "config.toml"
_LOCK = "lock"
_BASELINES = "baselines.json"


class RunDir:
    """A run's directory, open for training. Made by `lock_run`.

    The database may be ahead of the last checkpoint, but is never behind it.
    """

    def __init__(self, path: Path, config: Config) -> None:
        self.path = path.resolve()
        self.logs = self.path / "logs"
        self.scratch = self.path / "scratch"
        self.start = self.path / START
        self.checkpoints = Checkpoints(self.path)
        self._config = config
        self._text_from = SEEDING  # Steps before it are known to have lost their text.
        database.create(self.path)
        stored = database.read_settings(self.path) if self.is_seeded() else {}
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
        database.upgrade(self.path)
        database.write_settings(self.path, values(self._config))
        heading = f"# This run last started with precision = {json.dumps(self._config.dtype)}.\n\n"
        (self.scratch / CONFIG).write_text(heading + render(asked), encoding="utf-8")
        (self.scratch / CONFIG).replace(self.path / CONFIG)

    def roll_back(self, kinds: Collection[str]) -> Buffers | None:
        """Goes back to the last checkpoint, and gives its buffers. None: they have yet to be seeded."""
        self.checkpoints.tidy()
        seeded = self.is_seeded()
        database.roll_back(self.path, self.version)
        return read_buffers(self.path, self._config, kinds, self.version) if seeded else None

    def record(self, rows: Rows, summary: StepSummary | None = None) -> None:
        """Stores a step, or seeding, whole or not at all."""
        tables: dict[str, list[database.Row]] = {
            "steps": [(rows.step, json.dumps(msgspec.to_builtins(summary)))] if summary else [],
            "tasks": [_task_row(task) for task in rows.tasks],
            "rollouts": [_rollout_row(rollout) for rollout in rows.rollouts],
            "prompts": [_prompt_row(rollout) for rollout in rows.rollouts if rollout.prompt is not None],
            "flags": [astuple(flag) for flag in rows.flags],
        }
        forget = None
        kept = self._config.checkpoint.text_steps
        if kept is not None:
            forget = range(min(self._text_from, rows.step), rows.step + 1 - kept)
            self._text_from = max(SEEDING, forget.stop)
        database.insert(self.path, tables, forget)

    def record_evaluation(self, version: int, scores: Sequence[SuiteScore]) -> None:
        rows = [(version - 1, score.suite, json.dumps(score.as_json())) for score in scores]
        database.insert(self.path, {"evaluations": rows})

    def write_baselines(self, verdicts: Mapping[str, Verdicts]) -> None:
        """Keeps the starting policy's verdicts, by a digest of how each suite was asked."""
        (self.scratch / _BASELINES).write_bytes(msgspec.json.encode(verdicts))
        (self.scratch / _BASELINES).replace(self.path / _BASELINES)

    def read_baselines(self) -> dict[str, Verdicts]:
        file = self.path / _BASELINES
        return msgspec.json.decode(file.read_bytes(), type=dict[str, Verdicts]) if file.exists() else {}

    def has_evaluation(self, version: int) -> bool:
        return bool(database.select(self.path, "SELECT 1 FROM evaluations WHERE step = ?", version - 1))

    def is_seeded(self) -> bool:
        query = "SELECT 1 FROM tasks UNION ALL SELECT 1 FROM rollouts LIMIT 1"
        return bool(database.select(self.path, query))


def _task_row(task: TaskRecord) -> database.Row:
    return astuple(replace(task, inputs=json.dumps(task.inputs), outputs=json.dumps(task.outputs)))


def _rollout_row(rollout: RolloutRecord) -> database.Row:
    columns = asdict(rollout)
    del columns["prompt"]  # It has a table of its own.
    return tuple(columns.values())


def _prompt_row(rollout: RolloutRecord) -> database.Row:
    return rollout.step, rollout.kind, rollout.episode, rollout.role, rollout.prompt


def check_room(run: Path, needed: int) -> int:
    """Returns the bytes that are free or that the run's weights hold already. Raises if they are too few."""
    held = sum(file.stat().st_size for file in (*run.glob("checkpoints/*/*"), *run.glob("model/*")))
    existing = next(folder for folder in (run, *run.resolve().parents) if folder.is_dir())
    room = held + shutil.disk_usage(existing).free
    if room < needed:
        raise AzrError(
            f"The run needs {needed / 1e9:.3g} GB in {run}, but there is room for {room / 1e9:.3g}. "
            "Free some, lower checkpoint.keep, or choose another --run-dir."
        )
    return room


@contextmanager
def lock_run(path: Path, config: Config) -> Iterator[RunDir]:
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
