"""Reads tasks from JSON Lines, for `azr check` and for seeds."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from engine.config_file import suggest
from engine.errors import AzrError
from engine.selfplay.task import Kind, Task
from engine.support.files import read_json_lines


class Entry(Struct):
    kind: Kind
    draft: Task
    answer: str | None


class _Line(Struct):
    """The official seed files have `snippet` and `imports` in place of `kind` and `program`."""

    kind: str | None = None
    program: str | None = None
    snippet: str | None = None
    imports: tuple[str, ...] = ()
    input: str | None = None
    inputs: tuple[str, ...] | None = None
    message: str | None = None
    answer: str | None = None


def read_tasks(path: Path, kinds: Mapping[str, Kind], twice: bool = True) -> Iterator[Entry]:
    """With `twice`, an official triplet is a task of both deduction and abduction. Outputs are not read."""
    for place, line in read_json_lines(path, _Line):
        if line.kind is None and line.snippet is not None:
            names = ["deduction", "abduction"][: 1 + twice] if line.inputs is None else ["induction"]
            program = "\n".join([*(i for i in line.imports if i not in line.snippet), line.snippet])
        elif line.kind is None or line.program is None:
            raise AzrError(f"{place}: a task needs the fields `kind` and `program`.")
        elif line.kind not in kinds:
            raise AzrError(f"{place}: unknown kind {line.kind!r}.{suggest(line.kind, list(kinds))}")
        else:
            names = [line.kind]
            program = line.program
        for kind in (kinds[name] for name in names):
            inputs = line.inputs if kind.many_inputs else None if line.input is None else (line.input,)
            if inputs is None:
                field = "inputs" if kind.many_inputs else "input"
                raise AzrError(f"{place}: a task of kind {kind.name} needs the field `{field}`.")
            yield Entry(kind, Task(program, inputs, message=line.message or ""), line.answer)
