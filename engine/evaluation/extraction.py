"""Finds the answer in a response, however the model chose to lay it out."""

import re
import textwrap
from collections.abc import Sequence

import sandbox

_LONGEST = 8192  # characters of an assertion, or of the text in which a last number is looked for
_PIECES = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|==|[][(){}\n`#]|\Z""")
_NUMBER = re.compile(r"-?(?:\d++(?:,\d{3}\b)*+(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d++|/\d++)?")
_FORMULA = re.compile(r"\$\$?([^$]++)\$\$?|\\[(\[]((?:[^\\]|\\[^][()])*+)\\[])]")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}+\s")


def final_part(response: str) -> str:
    """What lies in the last answer tags, or after the thinking, or else the whole response."""
    return response.rpartition("</think>")[2].rpartition("<answer>")[2].partition("</answer>")[0]


def code_blocks(text: str) -> list[str]:
    """A fence may open after other words, and close after code. The last block may be cut off."""
    blocks: list[list[str]] = []
    inside = False
    indent = ""
    for line in text.split("\n"):
        before, fence, after = line.rstrip().rpartition("```")
        if not inside:
            if inside := bool(fence) and "```" not in before and (not after or after.strip().isalnum()):
                indent = "" if before.strip() else before
                blocks.append([])
        elif fence and not (after and before.strip()):
            inside = False
            blocks[-1] += [before.removeprefix(indent)] * bool(before.strip())
        else:
            blocks[-1].append(line.removeprefix(indent))
    return ["\n".join(lines) + "\n" for lines in blocks if "".join(lines).strip()]


def program(response: str, hints: Sequence[str] = ()) -> str | None:
    """The last block that holds one of `hints`, since models often add a test or an example after it."""
    final = final_part(response)
    blocks = code_blocks(final)
    for marks in (hints, ("def ", "class ")):
        if marked := [block for block in blocks if any(mark in block for mark in marks)]:
            return textwrap.dedent(marked[-1])
    if blocks:
        return blocks[0]
    unfenced = re.search(r"^ ?(?:def|class|import|from) ", final, re.MULTILINE)
    return final[unfenced.start() :].lstrip() if unfenced else None


def assertion(response: str) -> tuple[str | None, str | None]:
    """The two sides of the last assertion. A lone call stands for the left, a lone value for the right."""
    final = final_part(response)
    text = "".join(code_blocks(final)) or final
    starts = [match.end() for match in re.finditer(r"(?:^|[\s`])assert\b", text)]
    text = (text[starts[-1] :] if starts else text).strip().lstrip("`")[:_LONGEST]
    depth = 0
    sides = list[str]()
    start = 0
    for piece in _PIECES.finditer(text):
        depth += (piece[0] in ("(", "[", "{")) - (piece[0] in (")", "]", "}"))
        ends = not piece[0] or (not depth and piece[0] in ("\n", "`", "#"))
        if ends or (piece[0] == "==" and not depth and not sides):
            sides.append(text[start : piece.start()].strip())
            start = piece.end()
        if ends:
            break
    if len(sides) == 2:
        return (None, None) if sides[0].endswith("(??)") or sides[1] in ("??", "") else (sides[0], sides[1])
    try:
        sandbox.read(sides[0])
    except sandbox.NotData:
        return sides[0] if sides[0].startswith("f(") else None, None
    return None, sides[0]


def boxed(text: str) -> str | None:
    r"""What the last \boxed holds."""
    _, found, rest = text.rpartition("\\boxed")
    if found and rest.lstrip().startswith("{"):
        depth = 0
        for brace in re.finditer(r"\\.|[{}]", rest):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                return rest[rest.index("{") + 1 : brace.start()].strip() or None
    return None


def math_answer(response: str) -> str | None:
    """A boxed answer; or answer tags that hold no prose; or else the last formula or number."""
    final = final_part(response).strip()[-_LONGEST:]
    if answer := boxed(final) or boxed(response):
        return answer
    formulas = list(_FORMULA.finditer(final))
    if "</answer>" in response and final and len(formulas) != 1 and not _WORD.search(final):
        return final.replace("$", "").rstrip(".").strip() or None
    numbers = _NUMBER.findall(final, formulas[-1].end() if formulas else 0)
    if numbers:
        return str(numbers[-1]).replace(",", "")
    return (formulas[-1][1] or formulas[-1][2]).strip() or None if formulas else None
