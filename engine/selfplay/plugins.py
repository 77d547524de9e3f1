"""The task kinds that a config names, the user's own among them, with the user's templates in place."""

from pathlib import Path

from msgspec.structs import replace

from engine.config import SelfPlay
from engine.errors import AzrError, suggest
from engine.selfplay.frame import FRAME_FILE
from engine.selfplay.kinds import KINDS
from engine.selfplay.task import Kind
from engine.selfplay.user_code import require_arguments, resolve
from engine.support.files import read_text


def load_kinds(settings: SelfPlay) -> dict[str, Kind]:
    """The kinds to play, by name. Raises unless they can be played together, in this style."""
    kinds = name_kinds(settings)
    for name, kind in kinds.items():
        if settings.style not in kind.propose or settings.style not in kind.solve:
            raise AzrError(f"The kind {name} has no {settings.style} prompts. Change selfplay.style.")
        if kind.builds_on and not settings.seed_file and kinds.keys().isdisjoint(kind.builds_on):
            raise AzrError(
                f"{name} takes its programs from {' or '.join(kind.builds_on)}. "
                "Add one of them to selfplay.kinds, or set selfplay.seed_file."
            )
    return _with_templates(kinds, settings)


def solvable_kinds(settings: SelfPlay) -> dict[str, Kind]:
    """Every kind whose tasks can be put to a solver in this style, whether or not it is played."""
    kinds = {name: kind for name, kind in known_kinds(settings).items() if settings.style in kind.solve}
    return _with_templates(kinds, settings)


def known_kinds(settings: SelfPlay) -> dict[str, Kind]:
    """The built-in kinds and the user's own, as they are defined."""
    return KINDS | name_kinds(settings)


def _with_templates(kinds: dict[str, Kind], settings: SelfPlay) -> dict[str, Kind]:
    for file in _template_files(settings, kinds):
        if file.name == FRAME_FILE:
            continue
        name, role, _ = file.name.rsplit(".", 2)
        if name in kinds:
            form = getattr(kinds[name], role)[settings.style]
            form = replace(form, template=read_text(file), file=str(file))
            kinds[name] = replace(kinds[name], **{role: {settings.style: form}})
    return kinds


def name_kinds(settings: SelfPlay) -> dict[str, Kind]:
    """The kinds of `selfplay.kinds` by their names, as they are defined."""
    kinds = {kind.name: kind for kind in map(_kind, settings.kinds)}
    if len(kinds) < len(settings.kinds):
        raise AzrError("Two of selfplay.kinds have the same name. Rename one.")
    return kinds


def _template_files(settings: SelfPlay, kinds: dict[str, Kind]) -> list[Path]:
    if not settings.prompts:
        return []
    files = sorted(Path(settings.prompts).expanduser().glob("*.jinja"))
    if not files:
        raise AzrError(f"selfplay.prompts is {settings.prompts}, which holds no .jinja file.")
    known = [f"{name}.{role}.jinja" for name in KINDS | kinds for role in ("propose", "solve")]
    known.append(FRAME_FILE)
    for file in files:
        if file.name not in known:
            raise AzrError(f"{file} is not the name of a template.{suggest(file.name, known)}")
    return files


def _kind(entry: str) -> Kind:
    if ":" not in entry:
        if entry not in KINDS:
            raise AzrError(f"Bad value {entry!r} in selfplay.kinds.{suggest(entry, KINDS)}")
        return KINDS[entry]
    kind = resolve(entry, "selfplay.kinds")
    if not isinstance(kind, Kind):
        raise AzrError(f"{entry}, named in selfplay.kinds, is not an azr.Kind.")
    require_arguments(kind.grade, f"The grade of {entry}", ["judge", "task", "answer"])
    require_arguments(kind.accepts, f"The accepts of {entry}", ["judge", "draft"])
    require_arguments(kind.run, f"The run of {entry}", ["judge", "draft"])
    for form in (*kind.propose.values(), *kind.solve.values()):
        require_arguments(getattr(form, "reader", None), f"A form's reader in {entry}", ["reply", "settings"])
    return kind
