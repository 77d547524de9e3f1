"""The exceptions that users are meant to read."""

import importlib
from typing import Any


class AzrError(Exception):
    """Ends a command. The message names the cause and, where there is one, the fix."""

    status = 1


class Died(AzrError):
    """A process or a server is gone, and a new one may do better."""


class Interrupted(AzrError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def require(module: str, extra: str) -> Any:
    """A module that one of azr's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise AzrError(f'{error}. In azr\'s folder, run: pip install ".[{extra}]"') from None


def first(failure: BaseException) -> BaseException:
    """Of the exceptions that tasks raised together, the one that set off the others."""
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    return failure
