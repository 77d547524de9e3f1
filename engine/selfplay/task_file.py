"""Reads tasks that users wrote, or that `azr inspect` printed, for `azr check` and for seeds."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from engine.errors import AzrError, suggest
from engine.selfplay.task import Kind, Task
from engine.support.files import read_json_lines


class Entry(Struct):
    """A task that has yet to pass the gates. `place` names its line, for messages."""

    kind: Kind
    draft: Task
    place: str = ""


class TaskLine(Struct):
    """A line of a task file. The official seed files have `snippet` and `imports`, and no `kind`."""

    kind: str | None = None
    program: str | None = None
    snippet: str | None = None
    imports: tuple[str, ...] = ()
    input: str | None = None
    inputs: tuple[str, ...] | None = None
    message: str | None = None
    answer: str | None = None
    response: str | None = None  # a solver's whole reply, in place of `answer`
    proposal: str | None = None  # a proposer's whole reply, in place of the task


def read_seeds(path: Path, kinds: Mapping[str, Kind]) -> Iterator[Entry]:
    """A seed file's tasks. An official triplet is a task of both deduction and abduction."""
    for place, line in read_json_lines(path, TaskLine):
        yield from entries_of(line, place, kinds)


def entries_of(line: TaskLine, place: str, kinds: Mapping[str, Kind]) -> list[Entry]:
    """The line as a task of each kind that it can be. Outputs are never read: the gates compute them."""
    if line.kind is None and line.snippet is not None:
        names = ["deduction", "abduction"] if line.inputs is None else ["induction"]
        missing = [statement for statement in line.imports if statement not in line.snippet]
        program = "\n".join([*missing, line.snippet])
    elif line.kind is None or line.program is None:
        raise AzrError(f"{place}: a task needs the fields `kind` and `program`.")
    else:
        names = [kind_named(line.kind, place, kinds).name]
        program = line.program
    entries = []
    for name in names:
        draft = Task(program, _inputs(line, kinds[name], place), message=line.message or "")
        entries.append(Entry(kinds[name], draft, place))
    return entries


def kind_named(name: str, place: str, kinds: Mapping[str, Kind]) -> Kind:
    if name not in kinds:
        raise AzrError(
            f"{place}: unknown kind {name!r}.{suggest(name, kinds)} "
            "A kind of your own must be in selfplay.kinds."
        )
    return kinds[name]


def _inputs(line: TaskLine, kind: Kind, place: str) -> tuple[str, ...]:
    if kind.many_inputs:
        if line.inputs is None:
            raise AzrError(f"{place}: a task of kind {kind.name} needs the field `inputs`.")
        return line.inputs
    if line.input is not None:
        return (line.input,)
    if line.inputs is None or len(line.inputs) != 1:
        raise AzrError(f"{place}: a task of kind {kind.name} needs the field `input`, or one of `inputs`.")
    return line.inputs
