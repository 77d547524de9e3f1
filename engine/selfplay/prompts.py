"""The two prompt styles: how a question is put, and how its reply is read."""

import re
import traceback
from collections.abc import Callable, Sequence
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
    """One prompt: a Jinja template, and the reader of its reply, which gives None for a malformed one.

    A kind has a form for each style. In the compact style it is plain text that the model continues until
    one of the `stop` strings. In the reasoning style it is a question to think about and then answer.
    """

    template: str
    reader: Callable[[str, SelfPlay], T | None]
    stop: tuple[str, ...] = ()
    file: str | None = None  # where the template was read from, for messages

    def render(self, settings: SelfPlay, **values: object) -> tuple[str, str | None]:
        """The prompt's text and, for a question, the opening of the reply."""
        try:
            text = _compile(self.template).render(settings=settings, **values)
        except Exception as error:  # A template can raise whatever Python can.
            source = self.file or f"The template that starts {self.template[:40]!r}"
            raise AzrError(
                f"{source}, line {_template_line(error)}: {type(error).__name__}: {error}"
            ) from None
        return ask_to_think(text) if settings.style == "reasoning" else (text, None)

    def read(self, response: str, settings: SelfPlay) -> T | None:
        """What the response says, or None if it is malformed."""
        if settings.style == "compact":
            return self.reader(_before_stop(response, self.stop), settings)
        answer = _tagged_answer(response)
        return None if answer is None else self.reader(answer, settings)


def ask_to_think(question: str) -> tuple[str, str]:
    """The user's turn for a question in the reasoning style, and the opening of the reply."""
    return question + _THINK_FIRST, "<think>"


def blocks(answer: str, label: str) -> list[str]:
    """The contents of the fenced blocks with this label."""
    return [body.strip() for name, body in _FENCED.findall(answer) if name.lower() == label]


def whole_line(line: str, _: SelfPlay) -> str | None:
    """A reader that takes the whole reply for the answer."""
    return line.strip() or None


def last_block(label: str) -> Callable[[str, SelfPlay], str | None]:
    """A reader of the last block with this label or with none, or else of an answer with no fence."""

    def read(answer: str, _: SelfPlay) -> str | None:
        if "```" not in answer:
            return answer.strip() or None
        found = blocks(answer, label) or blocks(answer, "")
        if not found:
            return None
        return found[-1] or None

    return read


def _before_stop(response: str, stops: Sequence[str]) -> str:
    """The response up to its first stop string, which a sampler's last token may run past."""
    return min((response.partition(stop)[0] for stop in stops), key=len, default=response)


def _tagged_answer(response: str) -> str | None:
    """What lies in the answer tags, if they directly follow the thinking."""
    _, thought, rest = response.partition("</think>")
    gap, _, rest = rest.partition("<answer>")
    answer, closed, _ = rest.partition("</answer>")
    return answer if thought and closed and not gap.strip() else None


def _template_line(error: Exception) -> int:
    if isinstance(error, jinja2.TemplateSyntaxError):
        return error.lineno
    frames = traceback.extract_tb(error.__traceback__)
    return next((frame.lineno or 1 for frame in frames if frame.filename == "<template>"), 1)
