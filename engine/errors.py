"""The exceptions that users are meant to read, and help with their messages."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class AzrError(Exception):
    """Ends a command. The message names the cause and, where there is one, the fix."""

    status = 1


class Died(AzrError):
    """A process or a server is gone, and a new one may do better."""


class Mismatch(AzrError):
    """The samplers and the learner disagree on the policy. Its weights are in doubt, and are not saved."""


class Interrupted(AzrError):
    """The work was stopped on purpose. `status` is the command's exit status."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to end a message with: the choice that `word` is closest to, or else all of them."""
    listed = list(choices)
    if close := difflib.get_close_matches(word, listed, n=1):
        return f" Did you mean {close[0]}?"
    return f" Choose from: {', '.join(listed)}." if listed else ""


def last_words(output: str, status: int) -> str:
    """What a failed process said last or, if it said nothing, its exit status."""
    return output.strip().rpartition("\n")[2] or f"exit status {status}"


def require(module: str, extra: str) -> Any:
    """Imports a module that one of azr's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise AzrError(f'{error}. In azr\'s folder, run: pip install ".[{extra}]"') from None


def first(failure: BaseException) -> BaseException:
    """Of the exceptions that tasks raised together, the one that set off the others."""
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    return failure
