"""Reads tasks from JSON Lines, for `azr check` and for seeds."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from engine.config_file import suggest
from engine.errors import AzrError
from engine.selfplay.kinds import KINDS
from engine.selfplay.task import Task


class Line(msgspec.Struct):
    kind: str
    program: str
    input: str | None = None
    inputs: tuple[str, ...] | None = None
    message: str | None = None
    answer: str | None = None

    def draft(self) -> Task:
        inputs = self.inputs if KINDS[self.kind].many_inputs else (self.input or "",)
        return Task(self.program, inputs or (), message=self.message or "")


def read_tasks(path: Path) -> Iterator[Line]:
    """Skips blank lines, and names a bad one by its number."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise AzrError(f"Cannot read {path} as UTF-8 text: {error}") from None
    for number, source in enumerate(text.split("\n"), 1):
        if not source.strip():
            continue
        try:
            line = msgspec.json.decode(source, type=Line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise AzrError(f"{path}, line {number}: {error}") from None
        if line.kind not in KINDS:
            raise AzrError(
                f"{path}, line {number}: unknown kind {line.kind!r}.{suggest(line.kind, list(KINDS))}"
            )
        field = "inputs" if KINDS[line.kind].many_inputs else "input"
        if getattr(line, field) is None:
            raise AzrError(f"{path}, line {number}: a task of kind {line.kind} needs the field `{field}`.")
        yield line
