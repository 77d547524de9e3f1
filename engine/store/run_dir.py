"""A run's directory, for the one process that may write to it."""

import fcntl
import json
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import asdict, astuple, replace

from engine.config import Config
from engine.config_file import render, values
from engine.errors import AzrError
from engine.evaluation.result import SuiteScore
from engine.evaluation.scores import Verdicts
from engine.selfplay.buffer import Buffers
from engine.selfplay.seeding import SEEDING
from engine.store import compatibility, database
from engine.store.buffers import read_buffers
from engine.store.checkpoints import Checkpoints
from engine.store.inputs import KeptInputs, RunInputs, is_of_model
from engine.store.records import RolloutRecord, StepSummary, TaskRecord
from engine.store.rows import Rows
from engine.store.run import START
from engine.support import log
from engine.support.folders import FollowedFolder

CONFIG = "config.toml"
_LOCK = "lock"
_BASELINES = "baselines.json"


class RunDir:
    """A run's directory, open for training. Made by `lock_run`.

    The database may be ahead of the last checkpoint, but is never behind it.
    """

    def __init__(self, path: Path, config: Config) -> None:
        self._folder = FollowedFolder(path)
        self._named = path
        self._config = config
        self._text_from = SEEDING  # Steps before it are known to have lost their text.
        self._is_held_up = False
        self._is_closed = False
        if not self.version and self.checkpoints.has_model():
            raise AzrError(
                f"{path} has a trained model but no checkpoint to resume. Choose another --run-dir."
            )
        if not self.version:
            database.create(self.path)
        self._require_all_steps()

    @property
    def path(self) -> Path:
        """Where the run is now, even if it has been renamed."""
        if self._is_closed:  # An event loop that was given up on must not write without the lock.
            raise AzrError(f"{self._named} is no longer open for training.")
        return self._folder.path

    @property
    def has_moved(self) -> bool:
        return self.path != self._folder.first_path

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def scratch(self) -> Path:
        return self.path / "scratch"

    @property
    def start(self) -> Path:
        return self.path / START

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path)

    @property
    def version(self) -> int:
        """The steps that the last checkpoint holds."""
        return max(self.checkpoints.versions(), default=0)

    def has_begun(self) -> bool:
        """Whether the run has finished a step. Until then it holds nothing that is worth keeping."""
        return bool(database.select(self.path, "SELECT 1 FROM steps LIMIT 1"))

    def admit(self, inputs: RunInputs, accept_changes: bool) -> dict[str, object]:
        """Takes on the config and the inputs, and returns what has changed.

        A run that has begun must stay the same one, but `accept_changes` lets the user's own files differ.
        One that has not may become any other, and then starts afresh.
        """
        kept = KeptInputs(self.path)
        stored = database.read_settings(self.path)
        settings = compatibility.changed_settings(stored, values(self._config))
        obstacles = compatibility.obstacles(stored, settings, kept.exists())
        files = kept.differences(inputs.files)
        if self.has_begun():
            refused = {name: text for name, text in files.items() if is_of_model(name) or not accept_changes}
            if obstacles or refused:
                raise AzrError(compatibility.refusal(self._named, obstacles, refused))
            return settings | dict.fromkeys(files, "changed")
        if any(map(is_of_model, files)):  # What it took from another run was for the other model.
            shutil.rmtree(self.start, ignore_errors=True)
        if obstacles or files:
            self.start_afresh()
        return {}

    def start_afresh(self) -> None:
        """Drops all that a run has before its first step."""
        database.roll_back(self.path, SEEDING)
        KeptInputs(self.path).forget()
        (self.path / _BASELINES).unlink(missing_ok=True)

    def prepare(self, inputs: RunInputs, needed: int, asked: Config) -> None:
        """Readies the folder for training.

        `needed` is the most bytes that the run's weights will take up. `asked` is the config before it was
        fitted to this hardware, which is the one to resume from on any other.
        """
        shutil.rmtree(self.scratch, ignore_errors=True)
        for folder in (self.logs, self.scratch, self.checkpoints.folder):
            folder.mkdir(exist_ok=True)
        check_room(self.path, needed)
        KeptInputs(self.path).keep(inputs, self.version)
        database.write_settings(self.path, values(self._config))
        heading = f"# This run last started with precision = {json.dumps(self._config.dtype)}.\n\n"
        (self.scratch / CONFIG).write_text(heading + render(asked), encoding="utf-8")
        (self.scratch / CONFIG).replace(self.path / CONFIG)

    def roll_back(self) -> None:
        """Drops all that came after the last checkpoint."""
        self.checkpoints.tidy()
        if database.select(self.path, "SELECT 1 FROM steps WHERE step >= ? LIMIT 1", self.version):
            database.roll_back(self.path, self.version)

    def read_buffers(self, kinds: Collection[str]) -> Buffers | None:
        """The last checkpoint's buffers. None: they have yet to be seeded."""
        is_seeded = database.select(self.path, "SELECT 1 FROM tasks UNION ALL SELECT 1 FROM rollouts LIMIT 1")
        return read_buffers(self.path, self._config, kinds, self.version) if is_seeded else None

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
        was_held_up = self._is_held_up
        self._is_held_up = not database.insert(self.path, tables, forget)
        if self._is_held_up and not was_held_up:
            log.warning("a reader holds run.db, so new rows wait in pending.db")
        if forget is not None and not self._is_held_up:
            self._text_from = max(SEEDING, forget.stop)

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

    def close(self) -> None:
        with suppress(AzrError):  # It must not hide why the run ended.
            shutil.rmtree(self.scratch, ignore_errors=True)
            database.catch_up(self.path)
        self._is_closed = True

    def _require_all_steps(self) -> None:
        """Refuses a database that lacks some of the checkpoint's steps, which its buffers come from."""
        [row] = database.select(self.path, "SELECT count(*) AS steps FROM steps WHERE step < ?", self.version)
        if row["steps"] < self.version:
            raise AzrError(
                f"{self._named / database.NAME} has {row['steps']} steps, and the last checkpoint has "
                f"{self.version}. Put back the database that belongs to it. Nothing was changed."
            )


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
            directory.close()
