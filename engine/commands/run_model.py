"""Gets a checkpoint's weights as a model folder, for commands that must not import torch."""

import shutil
import subprocess
from pathlib import Path

from engine.config import Precision
from engine.errors import AzrError, last_words
from engine.node.children import python_module
from engine.store.checkpoints import Checkpoints
from engine.store.run import Run
from engine.store.run_dir import RunDir


def export_in_child(run: Run, version: int, folder: Path, dtype: Precision, adapter: bool) -> None:
    command = [*python_module("engine"), "export", f"--step={version}", f"--dtype={dtype}"]
    if adapter:
        command.append("--adapter")
    result = subprocess.run([*command, str(run.path), str(folder.resolve())], capture_output=True, text=True)
    if result.returncode:
        cause = last_words(result.stderr, result.returncode).removeprefix("azr: ")
        raise AzrError(f"Cannot copy the weights of {run.path}: {cause}")


def renew_model(directory: RunDir) -> None:
    """Makes the run's model folder again, unless it holds the last checkpoint's weights."""
    run = Run(directory.path)
    if not directory.version or run.model_is_current():
        return
    exported = directory.scratch / "model"
    shutil.rmtree(exported, ignore_errors=True)
    _export_as_trained(run, directory.version, exported)
    shutil.copytree(exported, run.model, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    directory.checkpoints.fill_model(exported, directory.version)


def latest_model(run: Run, exports: Path) -> Path:
    """A folder with the last checkpoint's weights: the run's own, or else a copy under `exports`."""
    versions = run.checkpoints()
    if not versions or run.model_is_current():
        return run.model
    written = Checkpoints(run.path).path(versions[-1]).stat().st_mtime_ns  # A step may be trained twice.
    folder = exports / f"{run.name}-step-{versions[-1]}-{written:x}"
    if not folder.exists():
        _export_as_trained(run, versions[-1], folder)
    return folder


def _export_as_trained(run: Run, version: int, folder: Path) -> None:
    export_in_child(run, version, folder, run.precision(version), adapter=run.config.learner.lora_rank > 0)
