"""Which settings may change when a run resumes: those that leave its records and its objective the same."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from engine.config_file import defaults
from engine.store.inputs import FOLDER, is_of_model

_FREE = (
    *("steps", "max_lag", "device", "placement", "precision", "stall_seconds", "max_restarts"),
    *("sampler.*", "checkpoint.*", "metrics.*", "oversight.*", "evaluation.*"),
    *("learner.ranks", "learner.launcher", "learner.threads", "learner.micro_batch_tokens"),
    *("learner.recompute", "learner.compile", "learner.max_mismatch", "learner.learning_rate"),
    *("learner.warmup_steps", "learner.decay"),
    *("sandbox.workers", "sandbox.namespaces", "sandbox.landlock"),
)
# These name files, which are compared by their contents if the run has kept those.
_PATHS = ("model", "selfplay.prompts", "selfplay.seed_file")


def changed_settings(stored: Mapping[str, object], wanted: Mapping[str, object]) -> dict[str, object]:
    """The wanted settings that differ. A new run has none stored."""
    if not stored:
        return {}
    stored = {**defaults(), **stored}  # A key that is newer than the run had its default's effect.
    return {key: value for key, value in wanted.items() if stored[key] != value}


def obstacles(
    stored: Mapping[str, object], changed: Mapping[str, object], has_kept_inputs: bool
) -> list[str]:
    """A sentence on each changed setting that may not change."""
    free = _FREE + _PATHS if has_kept_inputs else _FREE
    stored = {**defaults(), **stored}
    return [
        f"It was started with {key} = {stored[key]!r}, and cannot resume with {value!r}."
        for key, value in changed.items()
        if not any(fnmatchcase(key, pattern) for pattern in free)
    ]


def refusal(run: Path, settings: Sequence[str], files: Mapping[str, str]) -> str:
    """A message from the sentences on each setting and each file that is in the way."""
    sentences = [f"{run} would become another run.", *settings, *files.values()]
    if settings:
        sentences.append(f"`azr train {run}` resumes it with its own settings.")
    if files:
        sentences.append(f"{run / FOLDER} has the files that it used.")
    if not all(map(is_of_model, files)):
        sentences.append("To go on with your files as they are now, add --accept-changes.")
    return " ".join([*sentences, "Or choose another --run-dir."])
