"""Runs a program, and then a script whose assertions test its functions."""

import json
from collections.abc import Callable

from engine.evaluation.harnesses.definitions import load
from engine.evaluation.harnesses.plainness import require_plain
from engine.evaluation.harnesses.surroundings import imitate_plain_python


def f(arguments: str) -> bool:
    program, script = json.loads(arguments)
    imitate_plain_python()
    scope = load(program)
    for_script = {name: checked(value) if is_own(value) else value for name, value in scope.items()}
    exec(script, for_script)
    return True


def is_own(value: object) -> bool:
    """Whether the value can be called, and is no class of a library's."""
    module = getattr(value, "__module__", None)
    is_library_class = module == "typing" or (isinstance(value, type) and module != "solution")
    return callable(value) and not is_library_class


def checked(function: Callable[..., object]) -> Callable[..., object]:
    def call(*arguments: object, **keywords: object) -> object:
        result = function(*arguments, **keywords)
        require_plain(result)
        return result

    return call
