"""Finds the completed assertion in a response."""

import ast
import re
from contextlib import suppress

import sandbox
from engine.evaluation.extraction import final_part
from engine.selfplay.fences import fenced_blocks
from engine.selfplay.programs import UNREADABLE, parse

_LONGEST = 8192  # characters of an assertion
_ASSERT_OR_STRING = re.compile(r"""\bassert\b|(?<![\w\\])(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")""")
# What splits an assertion: `==`, a bracket or an end. Strings match whole, which hides any inside them.
_PIECES = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|==|[][(){}\n`#]|\Z""")


def assertion(response: str) -> tuple[str | None, str | None]:
    """The two sides of the last assertion. A lone call stands for the left, a lone value for the right."""
    sides = _split_sides(_last_assertion(response))
    if len(sides) == 2:
        left, right = sides
        if left.endswith("(??)") or right in ("??", ""):  # The question's blank is not filled in.
            return None, None
        return left, _without_trimmings(right)
    [lone] = sides
    if _is_value(lone):
        return None, lone
    if lone.startswith("f("):
        return lone, None
    return None, None


def _last_assertion(response: str) -> str:
    """The text after the last `assert`, or all of it if there is none. Code blocks come before prose."""
    final = final_part(response).replace("[ANSWER]", "\n").replace("[/ANSWER]", "\n")
    code = "\n".join(block.body for block in fenced_blocks(final))
    for text in (code, final):
        starts = [match.end() for match in _ASSERT_OR_STRING.finditer(text) if match[0] == "assert"]
        if starts:
            return text[starts[-1] :].strip()[:_LONGEST]
    return (code or final).strip().lstrip("`")[:_LONGEST]


def _split_sides(text: str) -> list[str]:
    """The expression that starts `text`, split in two at its first `==` outside brackets, if it has one."""
    sides: list[str] = []
    depth = 0
    start = 0
    end = len(text)
    for match in _PIECES.finditer(text):
        piece = match[0]
        if piece in ("(", "[", "{"):
            depth += 1
        elif piece in (")", "]", "}"):
            depth -= 1
        elif depth == 0 and piece in ("\n", "`", "#"):
            end = match.start()
            break
        elif depth == 0 and piece == "==" and not sides:
            sides.append(text[: match.start()].strip())
            start = match.end()
    sides.append(text[start:end].strip())
    return sides


def _without_trimmings(output: str) -> str:
    """An assertion's right side, less a sentence's ending, or the assertion's own message."""
    output = output.rstrip("*.")
    with suppress(*UNREADABLE):
        match parse(f"assert {output}").body:
            case [ast.Assert(test=value, msg=ast.Constant(value=str()) | ast.JoinedStr())]:
                return ast.unparse(value)
    return output


def _is_value(text: str) -> bool:
    try:
        sandbox.read(text)
    except sandbox.NotData:
        return False
    return True
