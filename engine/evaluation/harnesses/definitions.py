"""Loads a program for the sake of its functions, whatever examples stand beside them."""

import ast
import signal
from typing import Any

from engine.evaluation.harnesses.surroundings import new_module

LOADING_SECONDS = 10
DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def load(program: str) -> dict[str, Any]:
    """Runs `program` and returns what it defines.

    A top-level statement may be set-up or an example, so each is run, and passed over if it fails.
    """
    tree = ast.parse(program)
    tree.body = [node if isinstance(node, DEFINITIONS) else forgiven(node) for node in tree.body]
    scope = new_module("solution")
    signal.signal(signal.SIGPROF, give_up_on_statement)
    signal.setitimer(signal.ITIMER_PROF, LOADING_SECONDS, LOADING_SECONDS)
    exec(compile(ast.fix_missing_locations(tree), "<program>", "exec"), scope)
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    return scope


def forgiven(statement: ast.stmt) -> ast.stmt:
    match statement:
        case ast.Expr(value=ast.Constant()):  # A docstring may come before a `__future__` import.
            return statement
    return ast.Try([statement], [ast.ExceptHandler(None, None, [ast.Pass()])], [], [])


def give_up_on_statement(*_: object) -> None:
    """Ends one slow statement. The timer's next signal ends the job."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    raise TimeoutError
