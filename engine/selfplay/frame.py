"""The frame: the text around a question, which says how to lay out the reply."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from engine.config import SelfPlay
from engine.errors import AzrError
from engine.selfplay.templates import render
from engine.support.files import read_text

FRAME_FILE = "frame.jinja"

# An instruction model gets this as the user's turn. A base model gets it as its whole prompt.
_THINK_FIRST = """\
{% set layout -%}
first the reasoning, between think tags, and straight after it the final answer, between answer tags. \
For example:
<think> The reasoning goes here. </think>
<answer> The final answer goes here. </answer>
{%- endset %}
{%- if chat -%}
{{ question }}

Your reply has two parts: {{ layout }}
{%- else -%}
A user asks a question, and an assistant replies. Every reply has two parts: {{ layout }}

User: {{ question }}

Assistant:
{%- endif %}"""
_ONLY_ASK = "{% if chat %}{{ question }}{% else %}User: {{ question }}\n\nAssistant:{% endif %}"
_MARKER = "\0question\0"


class TextCodec(Protocol):
    """A model's tokenizer, or the planner's stand-in for one. `chat` is whether it has turns."""

    chat: bool

    async def encode(self, text: str, opening: str | None = None) -> Sequence[int]: ...

    async def decode_all(self, samples: Sequence[Sequence[int]]) -> list[str]: ...


class Frame(Struct, frozen=True):
    """A Jinja template around `question`, and the opening of the reply, which is written for the model."""

    template: str
    opening: str
    file: str | None = None  # where the template was read from, for messages

    @classmethod
    def of(cls, settings: SelfPlay) -> Frame:
        """The frame of the style in use: the user's own, if `selfplay.prompts` has one."""
        if settings.style == "compact":
            return cls(_ONLY_ASK, opening="")
        file = Path(settings.prompts or "", FRAME_FILE).expanduser()
        if not settings.prompts or not file.exists():
            return cls(_THINK_FIRST, opening="<think>")
        frame = cls(read_text(file), opening="<think>", file=str(file))
        if not any(_MARKER in frame._around(_MARKER, chat) for chat in (True, False)):
            raise AzrError(f"{file} leaves out the question. Put {{{{ question }}}} in it.")
        return frame

    async def encode(self, tokenizer: TextCodec, question: str) -> Sequence[int]:
        """The prompt that asks `question`, up to the opening of the reply."""
        text = self._around(question, tokenizer.chat)
        if tokenizer.chat:
            return await tokenizer.encode(text, self.opening)
        text = text.rstrip()
        return await tokenizer.encode(text if text.endswith(self.opening) else f"{text} {self.opening}")

    def _around(self, question: str, chat: bool) -> str:
        return render(self.template, self.file, question=question, chat=chat)
