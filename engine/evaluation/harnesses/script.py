"""Runs a script whose assertions are the test."""

from json import loads


def f(arguments: str) -> bool:
    [script] = loads(arguments)
    exec(script, {})
    return True
