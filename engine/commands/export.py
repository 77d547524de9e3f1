"""`azr export`: a checkpoint as a Hugging Face model folder, or as a PEFT adapter."""

import json
import shutil
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from torch import Tensor

from engine.config import Precision
from engine.errors import AzrError
from engine.learning.checkpoint import read_weights
from engine.learning.publishing import PolicyWriter
from engine.model import files as model_files
from engine.model.folder import fetch
from engine.model.loading import torch_dtype
from engine.store import database
from engine.store.checkpoints import Checkpoints


def export(run: Path, target: Path, step: int | None, dtype: Precision | None, adapter: bool) -> int:
    """Writes `target`, whole or not at all, and returns the step exported.

    A LoRA run is merged into its base, unless `adapter` is set.
    """
    has_adapters = bool(database.read_settings(run).get("learner.lora_rank"))
    checkpoints = Checkpoints(run)
    step = _choose_step(run, checkpoints.versions(), step)
    if adapter and not has_adapters:
        raise AzrError(f"{run} was trained in full, and has no adapter. Remove --adapter.")
    if target.exists() and any(target.iterdir()):
        raise AzrError(f"{target} is not empty, and azr overwrites nothing. Choose another folder.")

    precision = database.read_precision(run, step)
    partial = target.resolve().with_name(f".{target.resolve().name}.partial")
    try:
        model_files.copy_tokenizer(checkpoints.model, partial)
        if adapter:
            _write_adapter(checkpoints, step, dtype or precision, partial)
        elif has_adapters:
            # An adapter's update is small beside its base, and bfloat16 would round much of it away.
            _write_merged(checkpoints, step, precision, dtype or "float32", partial)
        else:
            dtype = dtype or precision
            _write_model(
                read_weights(checkpoints.path(step), torch_dtype(dtype)), checkpoints.model, dtype, partial
            )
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


def _write_model(tensors: dict[str, Tensor], like: Path, dtype: Precision, folder: Path) -> None:
    PolicyWriter(model_files.model_config(like, dtype)).write(tensors, folder)


def _write_adapter(checkpoints: Checkpoints, step: int, dtype: Precision, folder: Path) -> None:
    settings = json.loads((checkpoints.model / model_files.ADAPTER_CONFIG).read_bytes())
    tensors = read_weights(checkpoints.path(step), torch_dtype(dtype))
    PolicyWriter(settings, adapter=True).write(tensors, folder)


def _write_merged(
    checkpoints: Checkpoints, step: int, precision: Precision, dtype: Precision, folder: Path
) -> None:
    """Merges in fp32, into the base as the run had it: rounded to `precision`."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        _write_adapter(checkpoints, step, "float32", Path(scratch))
        base = fetch(str(peft.LoraConfig.from_pretrained(scratch).base_model_name_or_path))
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch_dtype(precision))
        merged = peft.PeftModel.from_pretrained(model.to(torch.float32), scratch).merge_and_unload()
    tensors = {name: weight.detach().to(torch_dtype(dtype)) for name, weight in merged.named_parameters()}
    _write_model(tensors, base, dtype, folder)
