"""Finds the final answer in a response to a math problem. Math-Verify reads what is found."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from engine.evaluation.extraction import after_thinking, final_part

_LONGEST = 8192  # characters at the end of a response, in which an answer with no box is looked for
_MOST_BARE_LINES = 3  # as of a displayed formula
# What opens a box, an escaped character, or a brace. A box with no braces runs to the end of its formula.
_BOX_PIECES = re.compile(r"(\\(?:boxed|fbox|framebox)\s*+\{)|\\boxed ++(-?[\d\\][^$\s]*+)|\\.|[{}]")
_PLACEHOLDER = re.compile(
    r"\s*+(?:|\.++|\\[lc]?dots|\\cdot|(?:\\text\{)?(?:your |final )*+answer\}?)\s*+", re.I
)
# All that may stand between the parts of one answer: a joining word, LaTeX's spacing, and a name with `=`.
_JOINING_WORD = r"\b(?:and|or|maybe|perhaps|possibly)\b"
_JOIN = re.compile(rf"(?:[\s$,;{{}}*]|\\(?:text|q?quad|[][(), ;])|{_JOINING_WORD}|\\?\w[\w{{}}()^]*+\s*+=)*+")
_THOUSANDS = re.compile(r"(?<=\d),(?:\\!\s*+)?(?=\d{3}\b)")
_TOKEN = re.compile(r"\S++|\n")
_PROSE_TOKEN = re.compile(r"[(\[\"]?(?:[a-zA-Z'-]{2,}+|[aI])[]).,:;!?\"]*+|\W++(?<![-+*/=^<>()])|\n")
# LaTeX between dollar signs (the first group), or in \( \) or \[ \] (the second).
_FORMULA = re.compile(r"\$\$?([^$]++)\$\$?|\\[(\[]((?:[^\\]|\\[^][()])*+)\\[])]")
# A word of prose, and not a LaTeX command or the inside of one.
_WORD = re.compile(r"(?<![\\a-zA-Z{])(?!(?:and|sin|cos|tan|log|sqrt)\b)[a-zA-Z]{3,}+(?![}(\\])")
_BOLD = re.compile(r"(?<![\w)])(\*\*|__)(?=\S)([^\n]+?)\1(?!\w)")
_LABEL = re.compile(r"\banswers?(?: (?:is|are)\b:?|\s*+[:=]|[ \t]*+\n)", re.IGNORECASE)
_SENTENCE_END = re.compile(r"\.\s|\n")


class _Found(NamedTuple):
    """A box, a formula or a number, and where it stands."""

    content: str
    start: int
    end: int


def math_answer(response: str, parts: int = 1) -> str | None:
    """The answer to a problem that asks for so many `parts`: boxed, labelled, alone, bold, or the last."""
    boxed = boxed_answer(final_part(response), parts) or boxed_answer(after_thinking(response), parts)
    if boxed:
        return boxed
    marked = final_part(response).strip()[-_LONGEST:]
    text = _BOLD.sub(r"\2", marked)
    for label in reversed(list(_LABEL.finditer(text))):
        if answer := _first_answer(text[label.end() :].strip()):
            return answer
    is_one_word = "</answer>" in response and text.isalpha()
    if is_one_word or (_is_bare(text) and len(text.splitlines()) <= _MOST_BARE_LINES):
        return _bare_answer(text)
    bold = [match[2] for match in _BOLD.finditer(marked) if _is_bare(match[2])]
    if bold:
        return _bare_answer(bold[-1])
    return _joined(_quantities(text)[::-1], text, backward=True)


def boxed_answer(text: str, parts: int = 1) -> str | None:
    """What the last box holds, after those that are listed with it, or that its answer still lacks."""
    boxes = _boxes(text)
    answer = _joined(boxes[::-1], text, backward=True)
    if answer is None:
        return None
    for box in reversed(boxes):
        if count_parts(answer) >= parts:
            break
        if box.content not in answer.split(", ") and box.content != answer:
            answer = f"{box.content}, {answer}"
    return answer


def count_parts(answer: str) -> int:
    """How many values an answer lists, by its commas outside brackets."""
    depth = 0
    count = 1
    for mark in re.findall(r"\\,|[][(){},]", _THOUSANDS.sub("", answer)):
        if mark in "([{":
            depth += 1
        elif mark in ")]}":
            depth -= 1
        elif mark == "," and depth == 0:
            count += 1
    return count


def _boxes(text: str) -> list[_Found]:
    """The innermost boxes that hold something."""
    found: list[_Found] = []
    open_braces: list[re.Match[str]] = []
    for piece in _BOX_PIECES.finditer(text):
        if piece[2]:
            found.append(_Found(piece[2].rstrip(".,"), *piece.span()))
        elif piece[1] or piece[0] == "{":
            open_braces.append(piece)
        elif piece[0] == "}" and open_braces:
            opening = open_braces.pop()
            is_innermost = not found or found[-1].start < opening.start()
            if opening[1] and is_innermost and not _PLACEHOLDER.fullmatch(text, opening.end(), piece.start()):
                content = text[opening.end() : piece.start()].strip()
                content = content[1:-1] if _FORMULA.fullmatch(content) and content[0] == "$" else content
                found.append(_Found(content, opening.start(), piece.end()))
    return found


def _quantities(text: str) -> list[_Found]:
    """The formulas of a text, and the numbers and expressions outside them."""
    formulas = [
        _Found((match[1] or match[2] or "").strip(), *match.span()) for match in _FORMULA.finditer(text)
    ]
    prose = _FORMULA.sub(lambda match: " " * len(match[0]), text)
    numbers = list(_unmarked_formulas(prose))
    return sorted((found for found in formulas + numbers if found.content), key=lambda found: found.start)


def _unmarked_formulas(text: str) -> Iterator[_Found]:
    """Each run of symbols between words that holds a digit or a LaTeX command."""
    run: list[re.Match[str]] = []
    for token in _TOKEN.finditer(text + "\n"):
        is_prose = _PROSE_TOKEN.fullmatch(token[0])
        if not is_prose:
            run.append(token)
        if run and (is_prose or token[0].endswith((".", ":", ";"))):
            start = run[0].start()
            content = text[start : run[-1].end()].rstrip(".,:;!?")
            run = []
            if re.search(r"[\d\\]", content):
                yield _Found(_THOUSANDS.sub("", content).strip("$`*"), start, start + len(content))


def _joined(candidates: list[_Found], text: str, backward: bool = False) -> str | None:
    """The first of the candidates, with those that are listed beside it, as in "2 and 7".

    So a hedge between two answers is wrong where one is wanted.
    """
    chosen = candidates[:1]
    for one, other in pairwise(candidates):
        gap = text[other.end : one.start] if backward else text[one.end : other.start]
        is_listed = re.search(r"[,;]|\b(?:and|or)\b", gap) and _JOIN.fullmatch(gap)
        if not is_listed:
            break
        chosen.append(other)
    return ", ".join(found.content for found in sorted(chosen, key=lambda found: found.start)) or None


def _first_answer(text: str) -> str | None:
    """The answer that follows a label."""
    quantities = _quantities(text)
    sentence = _SENTENCE_END.split(text, maxsplit=1)[0]
    if not quantities or quantities[0].start > len(sentence):
        is_a_name = not quantities and len(sentence.split()) == 1
        return _bare_answer(sentence) if is_a_name or _is_bare(sentence) else None
    if _is_bare(sentence) and quantities[0].end <= len(sentence):
        return _bare_answer(sentence)
    return _joined(quantities, text)


def _is_bare(text: str) -> bool:
    """Whether the text is only mathematics."""
    return bool(text.strip()) and not _WORD.search(_FORMULA.sub("", text))


def _bare_answer(text: str) -> str | None:
    if _FORMULA.search(text) and _JOIN.fullmatch(_FORMULA.sub("", text).rstrip(".")):
        return ", ".join(found.content for found in _quantities(text)) or None
    return re.sub(r"(?<!\\)\$|`", "", text).strip().rstrip(".").strip() or None
