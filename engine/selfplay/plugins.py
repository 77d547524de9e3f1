"""The user's own task kinds, prompt templates and reward, as the config names them."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine.config import Role, SelfPlay
from engine.config_file import suggest
from engine.errors import AzrError
from engine.selfplay.episode import Episode, Rollout
from engine.selfplay.kinds import KINDS
from engine.selfplay.task import Kind
from engine.support.files import read_text

# (kind, role, episode, rollout, azr's reward) -> the reward to train on
CustomReward = Callable[[str, Role, Episode, Rollout, float], float]


def resolve(path: str, key: str) -> Any:
    """The object at `module:NAME`, where the module may also lie in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # whatever the user's module raises
        raise AzrError(f"Cannot load {path}, named in {key}: {type(error).__name__}: {error}") from None


def load_kinds(settings: SelfPlay) -> dict[str, Kind]:
    """The kinds to play, by name, with the user's templates in place."""
    kinds = {kind.name: kind for kind in map(_kind, settings.kinds)}
    if len(kinds) < len(settings.kinds):
        raise AzrError("Two of selfplay.kinds have the same name. Rename one.")
    for name, kind in kinds.items():
        if settings.style not in kind.propose or settings.style not in kind.solve:
            raise AzrError(f"The kind {name} has no {settings.style} prompts. Change selfplay.style.")
        if kind.builds_on and not settings.seed_file and kinds.keys().isdisjoint(kind.builds_on):
            raise AzrError(
                f"{name} takes its programs from {' or '.join(kind.builds_on)}. "
                "Add one of them to selfplay.kinds, or set selfplay.seed_file."
            )
    if settings.prompts:
        files = sorted(Path(settings.prompts).expanduser().glob("*.jinja"))
        if not files:
            raise AzrError(f"selfplay.prompts is {settings.prompts}, which holds no .jinja file.")
        known = [f"{name}.{role}.jinja" for name in KINDS | kinds for role in ("propose", "solve")]
        for file in files:
            if file.name not in known:
                raise AzrError(f"{file} is not the name of a template.{suggest(file.name, known)}")
            name, role, _ = file.name.rsplit(".", 2)
            if name in kinds:
                form = getattr(kinds[name], role)[settings.style]
                form = replace(form, template=read_text(file))
                kinds[name] = replace(kinds[name], **{role: {settings.style: form}})
    return kinds


def _kind(entry: str) -> Kind:
    if ":" not in entry:
        if entry not in KINDS:
            raise AzrError(f"Bad value {entry!r} in selfplay.kinds.{suggest(entry, list(KINDS))}")
        return KINDS[entry]
    if not isinstance(kind := resolve(entry, "selfplay.kinds"), Kind):
        raise AzrError(f"{entry}, named in selfplay.kinds, is not an engine.selfplay.task.Kind.")
    return kind
