"""`azr export`: a checkpoint as a Hugging Face folder."""

import shutil
from pathlib import Path

import torch

from engine.errors import AzrError
from engine.learning.checkpoint import read_weights
from engine.learning.publishing import write_model
from engine.store import database
from engine.store.checkpoints import Checkpoints, copy_model_files


def export(run: Path, target: Path, step: int | None, dtype: str) -> int:
    """Returns the step exported. `target` appears whole, or not at all."""
    database.read_settings(run)  # refuses what is not a run
    checkpoints = Checkpoints(run)
    if not (versions := checkpoints.versions()):
        raise AzrError(f"{run} has no checkpoint yet.")
    if (step := versions[-1] if step is None else step) not in versions:
        raise AzrError(
            f"{run} has no checkpoint of step {step}. Choose from: {', '.join(map(str, versions))}."
        )
    if target.exists() and any(target.iterdir()):
        raise AzrError(f"{target} is not empty, and azr overwrites nothing. Choose another folder.")
    partial = target.resolve().with_name(f".{target.resolve().name}.partial")
    try:
        copy_model_files(checkpoints.model, partial, dtype)
        write_model(read_weights(checkpoints.path(step), getattr(torch, dtype)), partial)
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return step
