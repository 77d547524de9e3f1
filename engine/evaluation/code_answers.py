"""Finds the program in a response, and parts it from the prose around it."""

import ast
import re
from collections.abc import Sequence
from itertools import islice

from engine.evaluation.extraction import final_part
from engine.evaluation.suite import Problem
from engine.selfplay.fences import fenced_blocks
from engine.selfplay.programs import UNREADABLE, parse

_MOST_TRIES = 12  # at finding where code starts, and where it ends
_PYTHON_LABELS = ("", "py", "python", "python3")
_GIVES_A_RESULT = ("return", "yield", "print", "write")
_MARKS_OF_CODE = ("def ", "class ", "return", "print(")
_LINE_OF_CODE = re.compile(
    r"^[ \t]*+(?:(?:def|class|import|from|for|while|if|with|try|return)\b|@|[\w.]++\(|[\w.,\[\]: *]++=)",
    re.MULTILINE,
)
_DEFINITION = re.compile(r"^(?:def|class) ", re.MULTILINE)


def program_in(response: str, problem: Problem) -> str | None:
    """The program in a response, or None."""
    final = final_part(response)
    blocks = fenced_blocks(final)
    before_blocks = blocks[0].lead if blocks else final
    unfenced = _unfenced(re.sub(r"^ (?=\S)", "", before_blocks), problem.hints)
    python = [block.body for block in blocks if block.label in _PYTHON_LABELS]
    programs = [code for code in (unfenced, *map(_without_closing_prose, python)) if code]
    if programs:
        return _best_program(programs, problem.hints)
    return next((block.body for block in blocks if block.body), None)  # It is an answer, if a wrong one.


def is_body(code: str) -> bool:
    """Whether the code is the inside of a function, written with no indent."""
    try:
        waiting: list[ast.AST] = [parse(code)]
    except UNREADABLE:
        return False
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Return | ast.Yield):
            return True
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            waiting += ast.iter_child_nodes(node)
    return False


def _best_program(programs: Sequence[str], hints: Sequence[str]) -> str:
    """The last that holds one of `hints` and gives a result, since a test, a tip or an example may follow it.

    Failing that, it is the last that returns something, the last with a hint or a definition, or the first.
    """
    for required in ([hints, _GIVES_A_RESULT], [("return",)], [hints], [("def ", "class ")]):
        for program in reversed(programs):
            if all(any(mark in program for mark in marks) for marks in required):
                return program
    return programs[0]


def _unfenced(text: str, hints: Sequence[str]) -> str | None:
    """The first stretch of `text` that is a program, or else all from its first definition on."""
    for line in islice(_LINE_OF_CODE.finditer(text), _MOST_TRIES):
        code = _without_closing_prose(text[line.start() :])
        marks = [hint for hint in hints if hint in text] or _MARKS_OF_CODE
        if code and any(mark in code for mark in marks):
            return code
    definition = _DEFINITION.search(text)
    return text[definition.start() :] if definition else None


def _without_closing_prose(code: str) -> str | None:
    """The code up to the first top-level line that is no Python, or None if that leaves nothing."""
    lines = code.rstrip().split("\n")
    opening = ["if True:"] if code.startswith((" ", "\t")) else []  # so that a body parses
    for _ in range(_MOST_TRIES):
        try:
            statements = parse("\n".join([*opening, *lines])).body
            if not statements or not _is_lone_word(statements[-1]):
                return "\n".join(lines).rstrip() or None
            bad_line = statements[-1].lineno
        except SyntaxError as error:
            bad_line = error.lineno or 0
        except UNREADABLE:
            return None
        reached = lines[: bad_line - len(opening)]
        starts = [index for index, line in enumerate(reached) if line[:1].strip()]
        lines = lines[: max(starts, default=0)]
    return None


def _is_lone_word(statement: ast.stmt) -> bool:
    """Whether this is prose that happens to parse, such as `Done` or `Complexity: O(n)`."""
    match statement:
        case ast.Expr(value=ast.Name()) | ast.AnnAssign(value=None):
            return True
    return False
