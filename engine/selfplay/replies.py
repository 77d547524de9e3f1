"""Finds the parts of an answer, in any layout that has one plain reading."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import sandbox
from engine.config import SelfPlay
from engine.selfplay.fences import FencedBlock, blocks, fenced_blocks


class _Layout(NamedTuple):
    """A way to label a part without a fence: patterns for what comes before it, and for what ends it."""

    mark: str
    end: str


# From the strictest to the loosest. LABEL stands for the label.
_LAYOUTS = (
    _Layout(mark=r"#[ \t]*+LABEL(?: \d++)?:", end=r"\n```|\n#[ \t]*+\w++:"),
    _Layout(mark=r"<LABEL>", end=r"</LABEL>"),
    _Layout(mark=r"^[ \t*]*+(?:final )?LABEL(?: \d++)?\**+ ?[:=](?:\*\*)?", end=r"\n[ \t*]*+\w++\**+:"),
    _Layout(mark=r"\bLABEL\b[^\n.]{0,60}? (?:is|will be|would be)\b:?", end=r"\Z"),
    _Layout(mark=r"\bLABEL[ \t]*+\(", end=r"\)[^)]*+\Z"),
)
_RETURNS = _Layout(mark=r"\breturns\b:?", end=r"\Z")
_OTHER_LABELS = "(?:answer|result)"

# A string on one line. An apostrophe starts none, since it follows a letter.
_STRING = re.compile(r"""(?<![\w\\])(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")""")
_BEFORE_EXPLANATION = ("\n\n", "\n", ". ", ", because ", " because ", ", since ", " since ", ", which ")
_MARKUP = (("**", "**"), ("`", "`"), ("$$", "$$"), ("$", "$"), ("\\[", "\\]"), ("\\boxed{", "}"))
_CALLS = (
    re.compile(r"f\((.*)\)", re.DOTALL),
    re.compile(r"print\(f\((.*)\)\)", re.DOTALL),
    re.compile(r"(?:assert )?f\((.*?)\)\s*+==.+", re.DOTALL),
)
_CALL_AND_RESULT = re.compile(r"(?:assert )?f\(.*?\)\s*+(?:==?|->)\s*+(.+)", re.DOTALL)
_DEFINES_F = re.compile(r"^(?:def[ \t]+f\b|f[ \t]*=)", re.MULTILINE)
# What ends the text before a second choice, and what starts the text after a first.
_LEADS_TO_CHOICE = re.compile(r"\b(?:or|alternatively)\b[a-z ,]{0,25}\W*+\Z", re.IGNORECASE)
_OFFERS_A_CHOICE = re.compile(
    r"\W*+(?:or|alternatively|maybe|perhaps|possibly|(?:but )?it (?:could|might|may))\b", re.IGNORECASE
)


class _Part(NamedTuple):
    """A labelled part of an answer, with the text since the part before it, and the text that follows."""

    text: str
    before: str
    after: str


def last_block(label: str) -> Callable[[str, SelfPlay], str | None]:
    """A reader of the last part of an answer that has this label, or else of the answer as a whole."""

    def read(answer: str, _: SelfPlay) -> str | None:
        answer = answer.replace("\r\n", "\n").strip()
        found = _last_program(answer) if label == "python" else _last_value(answer, label)
        return found or None

    return read


def inputs_in(answer: str) -> list[str]:
    """A proposal's inputs, in the strictest layout that has any. Outside a fence, data comes first."""
    if fenced := blocks(answer, "input"):
        return [without_call(text) for text in fenced]
    by_layout = [_labelled(answer, "input", layout) for layout in _LAYOUTS]
    for parts in by_layout:
        if values := [value for part in parts if (value := _value_in(part.text, "input"))]:
            return values
    in_comments_or_tags = by_layout[0] or by_layout[1]
    return [part.text for part in in_comments_or_tags]


def message_in(answer: str) -> str | None:
    """A proposal's first message."""
    loose = (part.text for layout in _LAYOUTS for part in _labelled(answer, "message", layout))
    return next(iter([*blocks(answer, "message"), *loose]), None)


def without_call(arguments: str) -> str:
    """The arguments of a call of `f` on data, or else the text as it is."""
    for pattern in _CALLS:
        call = pattern.fullmatch(arguments)
        if call and sandbox.is_data(None, call[1]):
            return call[1]
    return arguments


def defines_f(code: str) -> bool:
    return bool(_DEFINES_F.search(code))


def _last_program(answer: str) -> str:
    """The last block that defines `f`, since an example may follow it."""
    found = fenced_blocks(answer)
    programs = [block.body for block in found if defines_f(block.body)] or [block.body for block in found]
    return programs[-1] if programs else answer


def _last_value(answer: str, label: str) -> str:
    """The last value in the strictest layout that has one. A hedge gives the whole answer, which is wrong."""
    if _is_data(answer, label):  # A string may hold anything that looks like a label.
        return answer
    found = fenced_blocks(answer)
    fenced = _block_parts([block for block in found if block.label == label], found, answer)
    choices = [fenced] if fenced else [parts for parts in _loose_parts(answer, label, found) if parts]
    for parts in choices:
        if value := _value_in(parts[-1].text, label):
            return answer if _is_hedged(parts) else value
    # It may be a kind's own sort of answer, such as a name.
    parts = choices[0]
    return answer if _is_hedged(parts) else _without_markup(parts[-1].text.removesuffix("."))


def _loose_parts(answer: str, label: str, found: Sequence[FencedBlock]) -> Iterator[list[_Part]]:
    """The parts that each layout finds, other than a fence with the label. The last is the whole answer."""
    for name in (label, _OTHER_LABELS):
        for layout in _LAYOUTS:
            yield _labelled(answer, name, layout)
    yield _block_parts(found, found, answer)
    if label == "output":
        yield _labelled(answer, label, _RETURNS)
    yield [_Part(answer, "", "")]


def _block_parts(chosen: Sequence[FencedBlock], found: Sequence[FencedBlock], answer: str) -> list[_Part]:
    """The chosen blocks as parts. Only the answer's last block has text after it that counts."""
    ending = answer.rpartition("```")[2]
    return [_Part(block.body.strip(), block.lead, ending if block is found[-1] else "") for block in chosen]


def _labelled(answer: str, label: str, layout: _Layout) -> list[_Part]:
    """The parts that have this label in this layout. A mark inside a string is none."""
    masked = _STRING.sub(lambda string: "_" * len(string[0]), answer)
    marks = list(re.finditer(layout.mark.replace("LABEL", label), masked, re.IGNORECASE | re.MULTILINE))
    ending = re.compile(layout.end.replace("LABEL", label), re.IGNORECASE)
    limits = [mark.start() for mark in marks[1:]] + [len(answer)]
    parts = []
    previous = 0
    for mark, limit in zip(marks, limits, strict=False):
        end = ending.search(masked, mark.end(), limit)
        text = answer[mark.end() : end.start() if end else limit].strip()
        parts.append(_Part(text, answer[previous : mark.start()], answer[end.end() : limit] if end else ""))
        previous = mark.end()
    return parts


def _is_hedged(parts: Sequence[_Part]) -> bool:
    """Whether the last part is offered as one of two."""
    last = parts[-1]
    has_rival = len(parts) > 1 and parts[-2].text != last.text
    return bool((has_rival and _LEADS_TO_CHOICE.search(last.before)) or _OFFERS_A_CHOICE.match(last.after))


def _value_in(text: str, label: str) -> str | None:
    """The data that starts the text, if no more than an explanation follows it."""
    for start, _, rest in [(text, "", ""), *map(text.partition, _BEFORE_EXPLANATION)]:
        value = _bare(start.strip(), label)
        if _is_data(value, label):
            offers_another = _OFFERS_A_CHOICE.match(rest) or _is_data(rest.strip().removesuffix("."), label)
            return None if offers_another else value
    return None


def _bare(text: str, label: str) -> str:
    """A value without its full stop, its markup, its label, or the call that it belongs to."""
    if _is_data(text.removesuffix("."), label):
        return text.removesuffix(".")
    text = _without_markup(text.removesuffix("."))
    text = re.sub(rf"^{label} ?[:=]\s*+", "", text, flags=re.IGNORECASE)
    if label == "input":
        return without_call(text)
    call = _CALL_AND_RESULT.fullmatch(text)
    return call[1] if call else text


def _without_markup(text: str) -> str:
    for opening, closing in _MARKUP:
        if text.startswith(opening) and text.endswith(closing) and not text.startswith("```"):
            text = text.removeprefix(opening).removesuffix(closing).strip()
    return text


def _is_data(text: str, label: str) -> bool:
    """Whether the text is one or more values, and not only a comment. An input may call any class."""
    arguments = sandbox.read_arguments(None if label == "input" else "", text)
    if arguments is None or {"f", "print", "input"} & set(arguments.classes):
        return False
    return bool(arguments.positional or (label == "input" and arguments.keywords))
