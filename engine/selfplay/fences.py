"""Finds the fenced blocks in a reply, in time linear in its length."""

import re
import textwrap
from typing import NamedTuple

_KNOWN = "python3?|py|input|output|message"
# A label is a known one, which the body may follow on the same line, or any word that ends its line.
_OPENING = re.compile(
    rf"`{{3,}}+[ \t]*+(?:({_KNOWN})(?![a-z_]):?|([a-z][\w+-]*+)(?=[ \t]*+\n))?", re.IGNORECASE
)
_ALSO_OPENS = re.compile(rf"```(?:(?:{_KNOWN})[ \t]*+\n|input )", re.IGNORECASE)
_FENCE = r"(?P<fence>```(?:`{1,2}(?!`))?)"
_CLOSING_OF_PROSE = re.compile(_FENCE)
# Strings match whole, which hides any fence inside them. In a comment, a quote is only a quote.
_CLOSING_OF_CODE = re.compile(
    rf"""{_FENCE} | \\. | \#(?:[^`\n]|`(?!``))*+
    | '{{3}}(?:[^\\]|\\.)*?'{{3}} | "{{3}}(?:[^\\]|\\.)*?"{{3}}
    | '(?:[^'\\\n]|\\.)*+' | "(?:[^"\\\n]|\\.)*+" """,
    re.VERBOSE | re.DOTALL,
)


class FencedBlock(NamedTuple):
    """A block's label in lower case, its content, and the prose between it and the block before."""

    label: str
    body: str
    lead: str


def fenced_blocks(text: str) -> list[FencedBlock]:
    """Every block of `text`. The next block's opening may close one, and so may the end of the text."""
    text = text.replace("\r\n", "\n")
    found = []
    position = 0
    while opening := _OPENING.search(text, position):
        label = (opening[1] or opening[2] or "").lower()
        lead = text[position : opening.start()]
        closing = _closing(text, opening.end(), label)
        body = text[opening.end() : closing.start() if closing else None]
        if closing or body.strip():
            found.append(FencedBlock(label, _dedented(body), lead))
        if not closing:
            break
        position = closing.start() if _ALSO_OPENS.match(text, closing.start()) else closing.end()
    return found


def blocks(answer: str, label: str) -> list[str]:
    """The contents of the fenced blocks with this label."""
    return [block.body.strip() for block in fenced_blocks(answer) if block.label == label]


def _closing(text: str, start: int, label: str) -> re.Match[str] | None:
    pattern = _CLOSING_OF_PROSE if label == "message" else _CLOSING_OF_CODE
    return next((match for match in pattern.finditer(text, start) if match["fence"]), None)


def _dedented(body: str) -> str:
    first_line, _, rest = body.partition("\n")
    if first_line.strip():
        return body.strip()
    return textwrap.dedent(rest).lstrip("\n").rstrip()
