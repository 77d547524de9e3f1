"""A run, live or finished, for those who read it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Unpack

import msgspec

from engine import config_file
from engine.config import Config, Precision
from engine.evaluation.result import SuiteScore
from engine.store import database
from engine.store.checkpoints import Checkpoints
from engine.store.listing import Filters, Listable, Record, list_records
from engine.store.records import EvaluationRecord, FlagRecord, Origin, RolloutRecord, StepSummary, TaskRecord

START = "start"  # the folder with the weights and tasks that a run took over from another
ORIGIN = "origin.json"


@dataclass(frozen=True)
class Run:
    """A run's directory, read afresh by each call. Made by `open_run`."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def model(self) -> Path:
        """The folder with the last checkpoint's model or adapter."""
        return Checkpoints(self.path).model

    @property
    def config(self) -> Config:
        """The config that it last started with, as that was fitted to the hardware."""
        return config_file.build(database.read_settings(self.path))

    @property
    def origin(self) -> Origin | None:
        """What it was started from, if that was another run."""
        file = self.path / START / ORIGIN
        return msgspec.json.decode(file.read_bytes(), type=Origin) if file.exists() else None

    def checkpoints(self) -> list[int]:
        """The number of steps in each checkpoint that is kept."""
        return Checkpoints(self.path).versions()

    def model_is_current(self) -> bool:
        """Whether `model` is known to hold the last checkpoint's weights. The user may move either."""
        checkpoints = Checkpoints(self.path)
        latest = max(checkpoints.versions(), default=0)
        if not checkpoints.has_model():
            return False
        if (
            checkpoints.model_version() is None
        ):  # as in format 1, where only later steps hint at later weights
            return not self.steps(step=f"{latest}:", limit=1)
        return checkpoints.model_version() == latest

    def precision(self, version: int) -> Precision:
        """The policy's type after this many steps."""
        steps = self.steps(step=version - 1)
        return steps[0].precision if steps else self.config.dtype

    def steps(self, *, limit: int | None = None, **filters: Unpack[Filters]) -> list[StepSummary]:
        """The summary of each finished step."""
        return self._list("steps", limit, filters)

    def tasks(self, *, limit: int | None = None, **filters: Unpack[Filters]) -> list[TaskRecord]:
        """The seeds, and each valid proposal."""
        return self._list("tasks", limit, filters)

    def rollouts(self, *, limit: int | None = None, **filters: Unpack[Filters]) -> list[RolloutRecord]:
        """Each proposal and each probe."""
        return self._list("rollouts", limit, filters)

    def flags(self, *, limit: int | None = None, **filters: Unpack[Filters]) -> list[FlagRecord]:
        """Each category that a response matched."""
        return self._list("flags", limit, filters)

    def stream(self, table: Listable, **filters: Unpack[Filters]) -> Iterator[Record]:
        """One of the four lists above, a record at a time, for a run that is larger than memory."""
        return list_records(self.path, table, filters)

    def evaluations(self) -> list[EvaluationRecord]:
        """The scores that were taken during training."""
        rows = database.select(self.path, "SELECT * FROM evaluations ORDER BY step, suite")
        return [
            EvaluationRecord(row["step"] + 1, SuiteScore.from_json(json.loads(row["scores"]))) for row in rows
        ]

    def _list(self, table: Listable, limit: int | None, filters: Filters) -> list[Any]:
        return list(islice(list_records(self.path, table, filters), limit))


# A run, or its directory.
RunLike = Run | Path | str


def open_run(run: RunLike) -> Run:
    """Opens a run to read. Raises if the folder is not one."""
    path = Path(run).expanduser()
    database.read_settings(path)
    return Run(path.resolve())
