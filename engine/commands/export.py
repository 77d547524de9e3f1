"""`azr export`: a checkpoint as a Hugging Face model folder, or as a PEFT adapter."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import get_args

import msgspec
import peft
import torch
from torch import Tensor

from engine.config import Precision
from engine.errors import AzrError, suggest
from engine.learning.checkpoint import read_weights
from engine.learning.publishing import PolicyWriter
from engine.model import files as model_files
from engine.model.folder import fetch, fetch_tokenizer, locate
from engine.model.loading import load_model, torch_dtype
from engine.model.names import FileLayout
from engine.store.checkpoints import Checkpoints
from engine.store.inputs import KEPT_MODEL_FILES
from engine.store.run import Run, RunLike, open_run
from engine.support.files import require_empty


def export(
    run: RunLike,
    folder: Path | str,
    *,
    step: int | None = None,
    dtype: Precision | None = None,
    adapter: bool = False,
) -> int:
    """Writes a checkpoint as a Hugging Face folder, whole or not at all, and returns its step.

    Args:
        run: The run.
        folder: A new or empty folder.
        step: The checkpoint. By default, the latest.
        dtype: By default the run's precision, or float32 for adapters that are merged.
        adapter: Write a LoRA run's adapters in PEFT's format, and do not merge them into their base.
    """
    source = open_run(run)
    target = Path(folder).expanduser()
    has_adapters = source.config.learner.lora_rank > 0
    checkpoints = Checkpoints(source.path)
    step = _choose_step(Path(run), checkpoints.versions(), step)
    if dtype not in (None, *get_args(Precision)):
        raise AzrError(f"Bad value {dtype!r} for dtype.{suggest(str(dtype), get_args(Precision))}")
    if adapter and not has_adapters:
        raise AzrError(f"{Path(run)} was trained in full, and has no adapter. Remove --adapter.")
    require_empty(target)
    checkpoints.require_whole(step)

    precision = source.precision(step)
    like = _model_files(source)
    partial = target.resolve().with_name(f".{target.resolve().name}.partial")
    try:
        model_files.copy_tokenizer(like, partial)
        if adapter:
            _write_adapter(checkpoints, step, dtype or precision, partial)
        elif has_adapters:
            # An adapter's update is small beside its base, and bfloat16 would round much of it away.
            _write_merged(checkpoints, step, precision, dtype or "float32", partial)
        else:
            dtype = dtype or precision
            tensors = read_weights(checkpoints.path(step), torch_dtype(dtype))
            original = _original(checkpoints.path(step))
            layout = FileLayout(like, original.tensors)
            tensors = layout.whole(tensors, lambda: fetch(source.config.model, original.revision))
            _write_model(tensors, like, dtype, partial)
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return step


def _choose_step(run: Path, kept: list[int], step: int | None) -> int:
    if not kept:
        raise AzrError(f"{run} has no checkpoint yet.")
    if step is None:
        return kept[-1]
    if step not in kept:
        raise AzrError(f"{run} has no checkpoint of step {step}. Choose from: {', '.join(map(str, kept))}.")
    return step


def _model_files(run: Run) -> Path:
    """A folder with the starting model's config and tokenizer. Format 1 has them only with its weights."""
    for folder in (run.path / KEPT_MODEL_FILES, run.model):
        if (folder / model_files.CONFIG).exists():
            return folder
    return fetch_tokenizer(run.config.model)


def _original(checkpoint: Path) -> model_files.OriginalModel:
    file = checkpoint / model_files.ORIGINAL
    if not file.exists():
        return model_files.OriginalModel()
    return msgspec.json.decode(file.read_bytes(), type=model_files.OriginalModel)


def _write_model(tensors: dict[str, Tensor], like: Path, dtype: Precision, folder: Path) -> None:
    PolicyWriter(model_files.model_config(like, dtype)).write(tensors, folder)


def _write_adapter(checkpoints: Checkpoints, step: int, dtype: Precision, folder: Path) -> None:
    settings = json.loads((checkpoints.path(step) / model_files.ADAPTER_CONFIG).read_bytes())
    tensors = read_weights(checkpoints.path(step), torch_dtype(dtype))
    PolicyWriter(settings, adapter=True).write(tensors, folder)


def _write_merged(
    checkpoints: Checkpoints, step: int, precision: Precision, dtype: Precision, folder: Path
) -> None:
    """Merges in fp32, into the base as the run had it: rounded to `precision`."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        _write_adapter(checkpoints, step, "float32", Path(scratch))
        base = Path(locate(scratch).folder)
        model = load_model(str(base), torch_dtype(precision))
        merged = peft.PeftModel.from_pretrained(model.to(torch.float32), scratch).merge_and_unload()
    tensors = {name: weight.detach().to(torch_dtype(dtype)) for name, weight in merged.named_parameters()}
    _write_model(FileLayout.read(base).whole(tensors, lambda: base), base, dtype, folder)
