"""Which settings may change when a run resumes: those that leave its records and its objective the same."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from engine.config_file import defaults
from engine.errors import AzrError

_FREE = (
    *("steps", "max_lag", "device", "placement", "precision", "stall_seconds", "max_restarts"),
    *("sampler.*", "checkpoint.*", "metrics.*", "oversight.*", "evaluation.*"),
    *("learner.ranks", "learner.launcher", "learner.threads", "learner.micro_batch_tokens"),
    *("learner.recompute", "learner.compile", "learner.max_mismatch", "learner.learning_rate"),
    *("learner.warmup_steps", "learner.decay"),
    *("sandbox.workers", "sandbox.namespaces", "sandbox.landlock"),
)


def changes(run: object, stored: Mapping[str, object], wanted: Mapping[str, object]) -> dict[str, object]:
    """The settings that differ. Raises if one of them may not. A new run has none stored."""
    if not stored:
        return {}
    stored = {**defaults(), **stored}  # A key that is newer than the run had its default's effect.
    changed = {key: value for key, value in wanted.items() if stored[key] != value}
    for key, value in changed.items():
        if not any(fnmatchcase(key, pattern) for pattern in _FREE):
            raise AzrError(
                f"{run} was started with {key} = {stored[key]!r}, and cannot resume with {value!r}. "
                "Change it back, or choose another --run-dir."
            )
    return changed
