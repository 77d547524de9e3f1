"""The two prompt styles: how a question is put, and how its reply is read."""

import re
from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import jinja2
from msgspec import Struct

from engine.config import SelfPlay
from engine.errors import AzrError

T = TypeVar("T")

_THINK_FIRST = """

Reason inside <think> and </think>. Then put your final answer, and nothing else, inside <answer> and \
</answer>."""

_SHARED = {
    "program_rules": """\
- Name the entry point `f`. It takes at least one argument and returns a value other than None.
- It returns plain data: numbers, strings, bytes, lists, tuples, sets or dicts.
- It is deterministic and quick: no randomness, clock, files, network or other outside state.
- It may import only: {{ modules | join(", ") }}.
- Imports, classes and helpers come first. Nothing follows `f`.""",
    "input_syntax": "Write an input as it would stand between the parentheses of a call to `f`: "
    "arguments separated by commas, and strings in quotes.",
}
_JINJA = jinja2.Environment(
    loader=jinja2.DictLoader(_SHARED), undefined=jinja2.StrictUndefined, autoescape=False
)
_compile = cache(_JINJA.from_string)
# A fence closes a block only at the end of a line, so that a string in the block may hold one.
_FENCED = re.compile(
    r"```(\w*)[ \t]*\r?\n((?:[^`]|`(?!``\w*[ \t]*\r?\n))*?)```(?=[ \t]*(?:\r?$|```))", re.MULTILINE
)


class Form(Struct, Generic[T], frozen=True):
    """A Jinja template, and the reader of its reply, which gives None for a malformed one.

    A form with `stop` strings is compact: plain text that the model continues. Any other is a question
    that the model thinks about and then answers.
    """

    template: str
    reader: Callable[[str, SelfPlay], T | None]
    stop: tuple[str, ...] = ()

    def render(self, **values: object) -> tuple[str, str | None]:
        """The prompt's text and, for a question, the opening of the reply."""
        try:
            text = _compile(self.template).render(values)
        except jinja2.TemplateError as error:
            raise AzrError(f"The prompt template that starts {self.template[:40]!r} fails: {error}") from None
        return (text, None) if self.stop else (text + _THINK_FIRST, "<think>")

    def read(self, response: str, settings: SelfPlay) -> T | None:
        if self.stop:
            # A sampler's last token may run past the stop string.
            return self.reader(min((response.partition(s)[0] for s in self.stop), key=len), settings)
        _, thought, rest = response.partition("</think>")
        gap, _, rest = rest.partition("<answer>")
        answer, closed, _ = rest.partition("</answer>")
        return self.reader(answer, settings) if thought and closed and not gap.strip() else None


def blocks(answer: str, label: str) -> list[str]:
    """The contents of the fenced blocks with this label."""
    return [body.strip() for name, body in _FENCED.findall(answer) if name.lower() == label]


def whole_line(line: str, _: SelfPlay) -> str | None:
    return line.strip() or None


def last_block(label: str) -> Callable[[str, SelfPlay], str | None]:
    """Reads a solution: the last block with this label or with none, or else an answer with no fence."""

    def read(answer: str, _: SelfPlay) -> str | None:
        if "```" not in answer:
            return answer.strip() or None
        return (blocks(answer, label) or blocks(answer, "") or [""])[-1] or None

    return read
