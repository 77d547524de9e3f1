"""Optional copies of each step's figures, for TensorBoard and Weights & Biases."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from engine.config import Config
from engine.config_file import values
from engine.errors import require
from engine.monitor.metrics import flatten

Track = Callable[[int, dict[str, Any]], None]


@contextmanager
def open_trackers(config: Config, run: Path, first_step: int) -> Iterator[Track]:
    """Yields a function that sends a step's figures to each tracker. A resumed run carries on in place."""
    settings = config.metrics
    board = None
    session = None
    with ExitStack() as stack:
        if settings.tensorboard:
            writer = require("tensorboardX", "tensorboard").SummaryWriter
            board = stack.enter_context(closing(writer(str(run / "tensorboard"), purge_step=first_step)))
        if settings.wandb_project:
            wandb = require("wandb", "wandb")
            session = stack.enter_context(
                wandb.init(
                    project=settings.wandb_project,
                    name=run.name,
                    id=_wandb_id(run),
                    resume="allow",
                    dir=run,
                    config=values(config),
                    settings=wandb.Settings(silent=True, console="off"),
                )
            )
            session.define_metric("*", step_metric="step")

        def track(step: int, figures: dict[str, Any]) -> None:
            scalars = {"/".join(path): number for path, number in flatten(figures)}
            if board:
                for name, number in scalars.items():
                    board.add_scalar(name, number, step)
            if session:
                session.log(scalars | {"step": step})

        yield track


def _wandb_id(run: Path) -> str:
    """An id that stays the same when the run resumes, and is another for a new run in the same folder."""
    created = (run / "lock").stat().st_mtime_ns
    return hashlib.sha256(f"{run}{created}".encode()).hexdigest()[:16]
