"""`azr train --from`: a new run takes over another's weights and buffers.

They are copied into the new run's `start` folder, so the other run may go on, or go away.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import msgspec

from engine.commands.configs import ConfigSource
from engine.commands.run_model import export_in_child
from engine.config import Config
from engine.config_file import Overrides, by_key
from engine.errors import AzrError
from engine.model.files import ADAPTER_CONFIG, read_adapter, write_json
from engine.model.folder import locate
from engine.runtime.setup import RunSetup
from engine.selfplay.kinds import KINDS
from engine.selfplay.task_file import read_seeds
from engine.store.buffers import read_buffers
from engine.store.database import is_run
from engine.store.records import Origin
from engine.store.run import ORIGIN, Run
from engine.store.run_dir import CONFIG, RunDir

_MODEL = "model"
_TASKS = "tasks.jsonl"
_BASE = "base"


def with_model_of(source: Run, config: Config, overrides: Overrides) -> Config:
    """The config with the source's model. Raises if the source has nothing to start from."""
    if not source.checkpoints():
        raise AzrError(f"{source.path} has no checkpoint to start from.")
    if by_key(overrides).get("model", source.config.model) != source.config.model:
        raise AzrError(f"--from takes the model of {source.path}, {source.config.model}. Set no other.")
    return msgspec.structs.replace(config, model=source.config.model)


def refuse_lost_origin(config: ConfigSource, run_dir: Path) -> None:
    """Refuses a new run on the config of one that began with --from, since a config does not say so."""
    named = Run(Path(config).expanduser().resolve())
    if named.origin and named.path != run_dir.resolve() and not is_run(run_dir):
        raise AzrError(
            f"{named.path} was started from {named.origin}. Add --from, or name {named.path / CONFIG} to "
            "start from the base model."
        )


def check_start(source: Run, config: Config) -> None:
    """Refuses a start that would lose what the source learned. `config` must have its precision settled."""
    old = source.config.learner
    merges = old.lora_rank and not _continues_adapters(source, config)
    if merges and config.learner.lora_rank and config.dtype == "bfloat16":
        raise AzrError(
            f"The adapters of {source.path} would be merged into a bfloat16 base, which rounds much of them "
            f"away. To go on training them, set learner.lora_rank = {old.lora_rank} and learner.lora_alpha = "
            f'{old.lora_alpha}. Or set precision = "float32".'
        )


def copy_start(source: Run, setup: RunSetup, directory: RunDir) -> None:
    """Fills the directory's `start` folder from the source's last checkpoint, unless the run has begun."""
    if directory.has_begun():
        origin = Run(directory.path).origin
        if origin and origin.run == str(source.path):
            return
        raise AzrError(
            f"{directory.path} is a run already, and --from starts a new one. Choose another --run-dir."
        )
    version = source.checkpoints()[-1]
    partial = directory.start.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    export_in_child(source, version, partial / _MODEL, "float32", _continues_adapters(source, setup.config))
    _write_tasks(source, version, setup, partial / _TASKS)
    _bring_base_along(source, partial, final=directory.start)
    (partial / ORIGIN).write_bytes(msgspec.json.encode(Origin(str(source.path), version)))
    directory.start_afresh()
    shutil.rmtree(directory.start, ignore_errors=True)  # An earlier try's may be for other settings.
    partial.rename(directory.start)


def with_start(setup: RunSetup, directory: RunDir) -> RunSetup:
    """The setup with the weights and the tasks of the directory's `start` folder, if it has one."""
    if not directory.start.exists():
        return setup
    adapter = read_adapter(directory.start / _MODEL)
    learner = setup.config.learner
    if adapter and (adapter.rank, adapter.alpha) != (learner.lora_rank, learner.lora_alpha):
        raise AzrError(
            f"{directory.path} starts from adapters with learner.lora_rank = {adapter.rank} and "
            f"learner.lora_alpha = {adapter.alpha:g}. Set those, or start it again with --from."
        )
    tasks = read_seeds(directory.start / _TASKS, KINDS | setup.rules.kinds)
    return replace(
        setup,
        model=replace(setup.model, source=locate(str(directory.start / _MODEL))),
        rules=replace(setup.rules, seeds=[*tasks, *setup.rules.seeds]),
    )


def _continues_adapters(source: Run, config: Config) -> bool:
    old = source.config.learner
    new = config.learner
    return old.lora_rank > 0 and (old.lora_rank, old.lora_alpha) == (new.lora_rank, new.lora_alpha)


def _bring_base_along(source: Run, partial: Path, final: Path) -> None:
    """Copies the adapters' base too, if it lies inside the source. `partial` is about to become `final`."""
    adapter = read_adapter(partial / _MODEL)
    if adapter and Path(adapter.base).is_relative_to(source.path):
        shutil.copytree(adapter.base, partial / _BASE)
        file = partial / _MODEL / ADAPTER_CONFIG
        write_json(file, json.loads(file.read_bytes()) | {"base_model_name_or_path": str(final / _BASE)})


def _write_tasks(source: Run, version: int, setup: RunSetup, file: Path) -> None:
    """Writes the source's buffers as a seed file, but for kinds of the user's that are no longer played."""
    [last_step] = source.steps(step=version - 1)
    buffers = read_buffers(source.path, source.config, last_step.solve_rate, version)
    with file.open("w", encoding="utf-8") as lines:
        for kind, tasks in buffers.tasks().items():
            if kind not in KINDS and kind not in setup.rules.kinds:
                continue
            for task in tasks:
                line = {"kind": kind, "program": task.program, "inputs": task.inputs, "message": task.message}
                lines.write(json.dumps(line) + "\n")
