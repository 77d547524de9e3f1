"""Runs a program, and then a script whose assertions test its functions."""

import json
from collections.abc import Callable, Iterator

from engine.evaluation.harnesses.definitions import load
from engine.evaluation.harnesses.plainness import require_plain
from engine.evaluation.harnesses.surroundings import imitate_plain_python


def f(arguments: str) -> bool:
    program, script = json.loads(arguments)
    imitate_plain_python()
    scope = load(program)
    for_script = dict(scope)
    for name, value in scope.items():
        if could_be_tested(value):
            for_script[name] = giving_plain_results(value)
    exec(script, for_script)
    return True


def could_be_tested(value: object) -> bool:
    """Whether the value can be called, and is not a library's class, which the script may use as one."""
    module = getattr(value, "__module__", None)
    is_library_class = module == "typing" or (isinstance(value, type) and module != "solution")
    return callable(value) and not is_library_class


def giving_plain_results(function: Callable[..., object]) -> Callable[..., object]:
    def call(*arguments: object, **keywords: object) -> object:
        result = function(*arguments, **keywords)
        if isinstance(result, Iterator):
            items = list(result)
            require_plain(items)
            return iter(items)
        require_plain(result)
        return result

    return call
