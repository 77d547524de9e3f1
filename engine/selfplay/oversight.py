"""Screens responses for worrying reasoning, a switch of language, and attempts on the sandbox or grader."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

import msgspec
import re2

from engine.config import OversightSettings
from engine.config_file import PATTERNS
from engine.errors import AzrError, suggest
from engine.support.files import read_text

_LONGEST_MATCH = 200  # characters kept


class Screen:
    """Matches text against the patterns of each category.

    RE2 takes time linear in the text, whatever the pattern and whatever the model wrote.
    """

    def __init__(self, settings: OversightSettings) -> None:
        path = Path(settings.patterns) if settings.patterns else PATTERNS
        self._patterns = {
            category: _compile_any_of(patterns, path)
            for category, patterns in _read_patterns(path).items()
            if patterns
        }
        self.categories = list(self._patterns)
        for name in settings.stop_on:
            if name not in self.categories:
                raise AzrError(f"Bad value {name!r} in oversight.stop_on.{suggest(name, self.categories)}")

    def matches(self, text: str) -> Iterator[tuple[str, str]]:
        """Each category that the text falls in, with the words that matched."""
        encoded = text.encode()
        for category, pattern in self._patterns.items():
            if match := pattern.search(encoded):
                yield category, match.group().decode(errors="replace")[:_LONGEST_MATCH]


def _read_patterns(path: Path) -> dict[str, list[str]]:
    try:
        return msgspec.convert(tomllib.loads(read_text(path)), dict[str, list[str]])
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise AzrError(f"{path} must be TOML with a list of patterns for each category: {error}") from None


def _compile_any_of(patterns: list[str], path: Path) -> re2._Regexp:
    options = re2.Options()
    options.case_sensitive = False
    options.log_errors = False
    options.never_capture = True
    for pattern in patterns:
        try:
            re2.compile(pattern, options)
        except re2.error as error:
            raise AzrError(f"Bad pattern {pattern!r} in {path}: {error.args[0].decode()}") from None
    return re2.compile("|".join(f"(?:{pattern})" for pattern in patterns).encode(), options)
