"""Renders the Jinja templates of prompts."""

import traceback
from functools import cache

import jinja2

from engine.errors import AzrError

# What any template may include.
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


def render(template: str, file: str | None, /, **values: object) -> str:
    """The template's text. A fault in it is reported by its line, and by its `file` if it has one."""
    try:
        return _compile(template).render(**values)
    except Exception as error:  # A template can raise whatever Python can.
        source = file or f"The template that starts {template[:40]!r}"
        raise AzrError(f"{source}, line {_line_of(error)}: {type(error).__name__}: {error}") from None


def _line_of(error: Exception) -> int:
    if isinstance(error, jinja2.TemplateSyntaxError):
        return error.lineno
    frames = traceback.extract_tb(error.__traceback__)
    return next((frame.lineno or 1 for frame in frames if frame.filename == "<template>"), 1)
