"""Reads the text of programs, without running them: to measure them, and to strip them."""

import ast
import importlib
import io
import tokenize
import warnings
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from statistics import fmean

from rapidfuzz.distance import Levenshtein

# complexipy crashes once the thread that imported it has ended, and a caller's thread may. This one stays.
_LASTING_THREAD = ThreadPoolExecutor(1)
complexipy = _LASTING_THREAD.submit(importlib.import_module, "complexipy").result()

# A program may be nested too deeply for a tool that walks it, and stripping comes before the gates.
UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError, tokenize.TokenError)
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


def parse(source: str) -> ast.Module:
    """The source's syntax tree, with no warnings about it. Raises one of `UNREADABLE`."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def parse_call(arguments: str) -> ast.Call:
    """The syntax tree of a call of `f` with these arguments. Raises one of `UNREADABLE`."""
    match parse(f"f({arguments}\n)").body:
        case [ast.Expr(value=ast.Call(func=ast.Name()) as call)]:
            return call
    raise ValueError("not one argument list")


def arguments_of(call: ast.Call) -> str:
    return ", ".join(map(ast.unparse, [*call.args, *call.keywords]))


def _or_zero(measure: Callable[[str], float]) -> Callable[[str], float]:
    """Makes a measure give 0 for a program that it cannot read."""

    @wraps(measure)
    def guarded(program: str) -> float:
        try:
            with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
                return measure(program)
        except UNREADABLE:
            return 0.0

    return guarded


@_or_zero
def cognitive_complexity(program: str) -> float:
    return float(complexipy.code_complexity(program).complexity)


@_or_zero
def halstead(program: str) -> float:
    """From 0 to 1: a blend of Halstead's effort and volume with the largest cyclomatic complexity."""
    from radon.complexity import cc_visit
    from radon.metrics import h_visit

    total = h_visit(program).total
    branches = max((block.complexity for block in cc_visit(program)), default=0)
    effort = min(total.effort / 1e4, 1)
    branching = min(branches / 10, 1)
    volume = min(total.volume / 500, 1)
    return float(0.5 * effort + 0.3 * branching + 0.2 * volume)


@_or_zero
def comments(program: str) -> float:
    tokens = tokenize.generate_tokens(io.StringIO(program).readline)
    return sum(token.type == tokenize.COMMENT for token in tokens)


def edit_distance(program: str, others: Sequence[str]) -> float:
    """From 0 to 1: the mean Levenshtein distance, as a share of the longer text."""
    return fmean([Levenshtein.normalized_distance(program, other) for other in others] or [0])


def strip(program: str, what: Collection[str]) -> str:
    """The program without its comments and docstrings, or without its globals, as `what` says."""
    if not what:
        return program
    try:
        tree = parse(program)
        if "globals" in what:
            program = _without_globals(program, tree)
        if "comments" in what:
            program = _without_comments(tree)
    except UNREADABLE:
        pass  # The gates will say what is wrong with it.
    return program


def _without_globals(program: str, tree: ast.Module) -> str:
    """Cuts top-level statements other than definitions out of the text, and out of `tree`."""
    lines = [line.encode() for line in io.StringIO(program, newline="")]  # Columns count bytes.
    for node in reversed(tree.body):
        if isinstance(node, _DEFINITIONS):
            continue
        tree.body.remove(node)
        first = node.lineno - 1
        last = (node.end_lineno or node.lineno) - 1
        rest = lines[first][: node.col_offset] + lines[last][node.end_col_offset :].lstrip(b"; ")
        lines[first : last + 1] = [rest] if rest.strip() else []
    return b"".join(lines).decode().strip()


def _without_comments(tree: ast.Module) -> str:
    """Writes the tree out, which drops comments, with its docstrings taken off."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(tree)
