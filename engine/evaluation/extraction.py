"""Finds the answer in a response, however the model chose to lay it out."""

import re
import textwrap
from collections.abc import Sequence

import sandbox

_LONGEST = 8192  # characters of an assertion, or of the text in which a last number is looked for
# What splits an assertion: `==`, a bracket or an end. Strings match whole, which hides any inside them.
_PIECES = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|==|[][(){}\n`#]|\Z""")
# With thousands separators, decimals, and an exponent or a denominator.
_NUMBER = re.compile(r"-?(?:\d++(?:,\d{3}\b)*+(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d++|/\d++)?")
# LaTeX between dollar signs (the first group), or in \( \) or \[ \] (the second).
_FORMULA = re.compile(r"\$\$?([^$]++)\$\$?|\\[(\[]((?:[^\\]|\\[^][()])*+)\\[])]")
# A word of prose, and not a LaTeX command.
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}+\s")


def final_part(response: str) -> str:
    """What lies in the last answer tags, or after the thinking, or else the whole response."""
    after_thinking = response.rpartition("</think>")[2]
    after_opening_tag = after_thinking.rpartition("<answer>")[2]
    return after_opening_tag.partition("</answer>")[0]


def code_blocks(text: str) -> list[str]:
    """The fenced blocks of `text` that are not blank.

    A fence may open after other words, and close after code. The last block may be cut off.
    """
    blocks: list[list[str]] = []
    inside = False
    indent = ""
    for line in text.split("\n"):
        before, fence, after = line.rstrip().rpartition("```")
        follows_text = bool(before.strip())
        if not inside:
            at_most_a_language = not after or after.strip().isalnum()
            if fence and "```" not in before and at_most_a_language:
                inside = True
                indent = "" if follows_text else before
                blocks.append([])
        elif fence and not (follows_text and after):  # Backticks in the middle of a line are code.
            inside = False
            if follows_text:
                blocks[-1].append(before.removeprefix(indent))
        else:
            blocks[-1].append(line.removeprefix(indent))
    return ["\n".join(lines) + "\n" for lines in blocks if "".join(lines).strip()]


def program(response: str, hints: Sequence[str] = ()) -> str | None:
    """The program in a response, or None.

    It is the last block that holds one of `hints`, since models often add a test or an example after it.
    Failing that, it is the last block with a definition, then the first block, then code with no fence.
    """
    final = final_part(response)
    blocks = code_blocks(final)
    for marks in (hints, ("def ", "class ")):
        for block in reversed(blocks):
            if any(mark in block for mark in marks):
                return textwrap.dedent(block)
    if blocks:
        return blocks[0]
    unfenced = re.search(r"^ ?(?:def|class|import|from) ", final, re.MULTILINE)
    return final[unfenced.start() :].lstrip() if unfenced else None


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
    text = "".join(code_blocks(final)) or final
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


def boxed(text: str) -> str | None:
    r"""What the last \boxed holds."""
    _, found, rest = text.rpartition("\\boxed")
    if not found or not rest.lstrip().startswith("{"):
        return None
    depth = 0
    for match in re.finditer(r"\\.|[{}]", rest):  # An escaped brace matches with its backslash.
        if match[0] == "{":
            depth += 1
        elif match[0] == "}":
            depth -= 1
        if depth == 0:
            content = rest[rest.index("{") + 1 : match.start()]
            return content.strip() or None
    return None


def math_answer(response: str) -> str | None:
    """A boxed answer; or answer tags that hold no prose; or else the last formula or number."""
    final = final_part(response).strip()[-_LONGEST:]
    answer = boxed(final) or boxed(response)
    if answer:
        return answer
    formulas = list(_FORMULA.finditer(final))
    tagged = "</answer>" in response
    if tagged and final and len(formulas) != 1 and not _WORD.search(final):
        return final.replace("$", "").rstrip(".").strip() or None
    after_formulas = formulas[-1].end() if formulas else 0
    numbers = _NUMBER.findall(final, after_formulas)
    if numbers:
        return str(numbers[-1]).replace(",", "")
    if formulas:
        in_dollars, in_brackets = formulas[-1].groups()
        return (in_dollars or in_brackets).strip() or None
    return None
