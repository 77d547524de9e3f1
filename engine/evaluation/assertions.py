"""Finds the completed assertion in a response."""

import re

import sandbox
from engine.evaluation.extraction import final_part
from engine.selfplay.fences import fenced_blocks

_LONGEST = 8192  # characters of an assertion
# What splits an assertion: `==`, a bracket or an end. Strings match whole, which hides any inside them.
_PIECES = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|==|[][(){}\n`#]|\Z""")


def assertion(response: str) -> tuple[str | None, str | None]:
    """The two sides of the last assertion. A lone call stands for the left, a lone value for the right."""
    sides = _split_sides(_last_assertion(response))
    if len(sides) == 2:
        left, right = sides
        if left.endswith("(??)") or right in ("??", ""):  # The question's blank is not filled in.
            return None, None
        return left, right
    [lone] = sides
    if _is_value(lone):
        return None, lone
    if lone.startswith("f("):
        return lone, None
    return None, None


def _last_assertion(response: str) -> str:
    """The text after the last `assert`, or all of it if there is none. Code blocks come before prose."""
    final = final_part(response)
    text = "\n".join(block.body for block in fenced_blocks(final)) or final
    starts = [match.end() for match in re.finditer(r"(?:^|[\s`])assert\b", text)]
    if starts:
        text = text[starts[-1] :]
    return text.strip().lstrip("`")[:_LONGEST]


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


def _is_value(text: str) -> bool:
    try:
        sandbox.read(text)
    except sandbox.NotData:
        return False
    return True
