"""Reads a reply in the reasoning style: first its tags, and then the parts of its answer.

The tags are the format that is trained, and must be right. Inside them, any layout with one plain reading
will do.
"""

import re
from collections.abc import Callable, Iterator, Sequence

import sandbox
from engine.config import SelfPlay
from engine.selfplay.fences import FencedBlock, blocks, fenced_blocks

_THOUGHT_THEN_ANSWER = re.compile(r"</think>\s*+(?=<answer>)")
# A base model may not stop, and go on to invent the next turn.
_NEXT_REPLY = re.compile(r"^Assistant:|\bAssistant:\s*+<think>", re.MULTILINE)
_NEXT_QUESTION = re.compile(r"(?:^|</answer>)[ \t]*+User:", re.MULTILINE)
_HEDGE = re.compile(r"\b(?:or|either|maybe|perhaps|alternatively)\b", re.IGNORECASE)
_ONLY_A_HEDGE = re.compile(rf"(?:\W*+{_HEDGE.pattern})++\W*+", re.IGNORECASE)
# A string on one line. An apostrophe starts none, since it follows a letter.
_STRING = re.compile(r"""(?<![\w\\])(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")""")
_DEFINES_F = re.compile(r"^(?:def[ \t]+f\b|f[ \t]*=)", re.MULTILINE)
_BEFORE_EXPLANATION = ("\n\n", "\n", ". ", ", because ", " because ", ", since ", " since ")
_WRAPPERS = (("**", "**"), ("`", "`"), ("$", "$"), ("\\boxed{", "}"))
# A call of f whose result follows, as in `assert f(1) == 2`.
_CALL_AND_RESULT = re.compile(r"(?:assert )?f\(.*?\)\s*+(?:==?|->|returns)\s*+(.+)", re.DOTALL)
_CALL = re.compile(r"f\((.*)\)", re.DOTALL)


def own_turn(response: str) -> str:
    """The response, less any turns that it invents after its own."""
    response = _NEXT_REPLY.split(response, maxsplit=1)[0]
    answered = response.find("</answer>")
    question = _NEXT_QUESTION.search(response, answered) if answered >= 0 else None
    return response[: question.end()].removesuffix("User:") if question else response


def tagged_answer(response: str) -> str | None:
    """What lies in the last answer tags. Some pair of them must directly follow the thinking."""
    response = own_turn(response)
    thought = _THOUGHT_THEN_ANSWER.search(response)
    if not thought or "</answer>" not in response[thought.end() :]:
        return None
    before, _, rest = response.rpartition("<answer>")
    is_only_mentioned = "</answer>" not in rest and "```" not in rest and before.rpartition("\n")[2].strip()
    if is_only_mentioned:
        return untagged_answer(response.rpartition("</answer>")[0])
    return untagged_answer(response)


def untagged_answer(response: str) -> str:
    """What follows the last opening tag, or else the thinking, or else all of the response."""
    marker = "<answer>" if "<answer>" in response else "</think>"
    return response.rpartition(marker)[2].partition("</answer>")[0]


def labelled(answer: str, label: str) -> list[str]:
    """The parts of an answer that have this label, in the strictest layout that it uses."""
    return blocks(answer, label) or _loosely_labelled(answer, label)


def last_block(label: str) -> Callable[[str, SelfPlay], str | None]:
    """A reader of the last part of an answer that has this label, or else of the answer as a whole."""

    def read(answer: str, _: SelfPlay) -> str | None:
        found = _last_program(answer) if label == "python" else _last_value(answer.strip(), label)
        return found or None

    return read


def without_call(arguments: str) -> str:
    """The arguments of a call of `f` on data, or else the text as it is."""
    call = _CALL.fullmatch(arguments)
    return call[1] if call and sandbox.is_data(None, call[1]) else arguments


def _last_program(answer: str) -> str | None:
    """The last block that defines `f`, since an example may follow it."""
    found = fenced_blocks(answer)
    if not found:
        return answer.strip()
    return _last_of([block for block in found if _DEFINES_F.search(block.body)] or found)


def _last_value(answer: str, label: str) -> str | None:
    if _is_data(answer):  # A string may hold anything that looks like a label.
        return answer
    found = fenced_blocks(answer)
    fenced = [block for block in found if block.label == label]
    if fenced:
        return _bare(_last_of(fenced), label)
    between_tags = answer.rpartition(f"<{label}>")[0].rpartition(f"</{label}>")
    if between_tags[1] and _ONLY_A_HEDGE.fullmatch(between_tags[2]):
        return answer
    parts = _loosely_labelled(answer, label) or _loosely_labelled(answer, "(?:answer|result)")
    if parts:
        return _bare(parts[-1], label)
    return _bare(_last_of(found) if found else answer, label)


def _last_of(found: Sequence[FencedBlock]) -> str:
    """The last block's content, or both if it is offered beside the one before."""
    last = found[-1]
    if len(found) > 1 and found[-2].body != last.body and _ONLY_A_HEDGE.fullmatch(last.lead):
        return f"{found[-2].body}\nor\n{last.body}"
    return last.body


def _loosely_labelled(answer: str, label: str) -> list[str]:
    """The parts that follow the first kind of mark that the answer has."""
    outside_strings = _STRING.sub(lambda string: "_" * len(string[0]), answer)
    for mark, end in (
        (rf"#[ \t]*+{label}(?: \d++)?:", r"\n```|\n#[ \t]*+\w++:"),
        (rf"<{label}>", f"</{label}>"),
        (rf"^[ \t*]*+(?:final )?{label}(?: \d++)?\**+:(?:\*\*)?", r"\n[ \t*]*+\w++\**+:"),
        (rf"\b{label} (?:is|will be|would be)\b:?", r"\Z"),
    ):
        parts = [answer[span] for span in _marked(outside_strings, mark, end)]
        if parts and label == "message":
            return [part.strip() for part in parts]
        if any(_HEDGE.search(part) and not _is_data(_leading_value(part)) for part in parts[:-1]):
            return [answer]
        if parts:
            return [_leading_value(part) for part in parts]
    call = re.search(rf"\b{label}[ \t]*+\(", outside_strings, re.IGNORECASE)
    inside = answer[call.end() :].rpartition(")")[0] if call else ""
    return [inside] if _is_data(inside) else []


def _marked(text: str, mark: str, end: str) -> Iterator[slice]:
    """Where the text after each `mark` lies, up to an `end` or the next mark."""
    marks = list(re.finditer(mark, text, re.IGNORECASE | re.MULTILINE))
    limits = [match.start() for match in marks[1:]] + [len(text)]
    ending = re.compile(end, re.IGNORECASE)
    for match, limit in zip(marks, limits, strict=False):
        ended = ending.search(text, match.end(), limit)
        yield slice(match.end(), ended.start() if ended else limit)


def _leading_value(text: str) -> str:
    """The value that starts the text, if only an explanation follows it. Otherwise all of the text."""
    text = text.strip()
    if text.startswith("```") and (found := fenced_blocks(text)):
        return _last_of(found)
    for value, _, rest in [(text, "", ""), *map(text.partition, _BEFORE_EXPLANATION)]:
        value = _unwrapped(value.strip().removesuffix("."))
        if _is_data(without_call(value)) and not _HEDGE.search(rest):
            return value
    return text.removesuffix(".")


def _bare(text: str, label: str) -> str:
    """A value without its markup, and without the call that it belongs to."""
    if _is_data(text):
        return text
    text = _unwrapped(text)
    if label == "input":
        return without_call(text)
    call = _CALL_AND_RESULT.fullmatch(text)
    return call[1] if call else text


def _unwrapped(text: str) -> str:
    for opening, closing in _WRAPPERS:
        if text.startswith(opening) and text.endswith(closing):
            text = text.removeprefix(opening).removesuffix(closing).strip()
    return text


def _is_data(text: str) -> bool:
    """Whether the text is one or more values, and not only a comment."""
    arguments = sandbox.read_arguments(None, text)
    if arguments is None or _CALL.fullmatch(text) or {"input", "output"} & set(arguments.classes):
        return False
    return bool(arguments.positional or arguments.keywords)
