"""Screens responses for worrying reasoning, a switch of language, and attempts on the sandbox or grader."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec
import re2

from engine.config import OversightSettings
from engine.config_file import PATTERNS, suggest
from engine.errors import AzrError
from engine.store.rows import RolloutRow
from engine.support.files import read_text


class Flag(NamedTuple):
    """It keeps the whole response, whatever becomes of the rollout's text."""

    step: int
    kind: str
    episode: int
    role: str
    probe: int
    category: str
    matched: str
    text: str


class Screen:
    """RE2 takes time linear in the text, whatever the pattern and whatever the model wrote."""

    def __init__(self, settings: OversightSettings) -> None:
        path = Path(settings.patterns) if settings.patterns else PATTERNS
        try:
            categories = msgspec.convert(tomllib.loads(read_text(path)), dict[str, list[str]])
        except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
            raise AzrError(
                f"{path} must be TOML with a list of patterns for each category: {error}"
            ) from None
        options = re2.Options()
        options.case_sensitive = False
        options.log_errors = False
        options.never_capture = True
        for pattern in (pattern for patterns in categories.values() for pattern in patterns):
            try:
                re2.compile(pattern, options)
            except re2.error as error:
                raise AzrError(f"Bad pattern {pattern!r} in {path}: {error.args[0].decode()}") from None
        self._patterns = {
            category: re2.compile("|".join(f"(?:{pattern})" for pattern in patterns).encode(), options)
            for category, patterns in categories.items()
            if patterns
        }
        self.categories = list(self._patterns)
        for name in settings.stop_on:
            if name not in self.categories:
                raise AzrError(f"Bad value {name!r} in oversight.stop_on.{suggest(name, self.categories)}")

    def flags(self, rollouts: Iterable[RolloutRow]) -> list[Flag]:
        return [
            Flag(*rollout[:5], category, match.group().decode(errors="replace")[:200], rollout.text)
            for rollout in rollouts
            for category, pattern in self._patterns.items()
            if (match := pattern.search(rollout.text.encode()))
        ]
