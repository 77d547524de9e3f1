"""Reads the text of programs, without running them: to measure them, and to strip them."""

import ast
import io
import tokenize
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import wraps
from statistics import fmean

# On the main thread: complexipy crashes once the thread that imported it has ended.
import complexipy
from rapidfuzz.distance import Levenshtein

# A program may be nested too deeply for a tool that walks it, and stripping comes before the gates.
_UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError, tokenize.TokenError)
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


def _or_zero(measure: Callable[[str], float]) -> Callable[[str], float]:
    @wraps(measure)
    def guarded(program: str) -> float:
        try:
            with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
                return measure(program)
        except _UNREADABLE:
            return 0.0

    return guarded


@_or_zero
def cognitive_complexity(program: str) -> float:
    return complexipy.code_complexity(program).complexity


@_or_zero
def halstead(program: str) -> float:
    """From 0 to 1: a blend of Halstead's effort and volume with the largest cyclomatic complexity."""
    from radon.complexity import cc_visit
    from radon.metrics import h_visit

    total = h_visit(program).total
    branches = max((block.complexity for block in cc_visit(program)), default=0)
    return float(
        0.5 * min(total.effort / 1e4, 1) + 0.3 * min(branches / 10, 1) + 0.2 * min(total.volume / 500, 1)
    )


@_or_zero
def comments(program: str) -> float:
    tokens = tokenize.generate_tokens(io.StringIO(program).readline)
    return sum(token.type == tokenize.COMMENT for token in tokens)


def edit_distance(program: str, others: Sequence[str]) -> float:
    """From 0 to 1: the mean Levenshtein distance, as a share of the longer text."""
    return fmean([Levenshtein.normalized_distance(program, other) for other in others] or [0])


def strip(program: str, what: Collection[str]) -> str:
    """Without its comments and docstrings, or without top-level statements other than definitions."""
    if not what:
        return program
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(program)
        if "globals" in what:
            lines = [line.encode() for line in io.StringIO(program, newline="")]  # Columns count bytes.
            for node in reversed(tree.body):
                if not isinstance(node, _DEFINITIONS):
                    tree.body.remove(node)
                    first = node.lineno - 1
                    last = (node.end_lineno or node.lineno) - 1
                    rest = lines[first][: node.col_offset] + lines[last][node.end_col_offset :].lstrip(b"; ")
                    lines[first : last + 1] = [rest] if rest.strip() else []
            program = b"".join(lines).decode().strip()
        if "comments" in what:
            for block in ast.walk(tree):
                if isinstance(block, ast.Module | ast.FunctionDef | ast.ClassDef) and ast.get_docstring(
                    block
                ):
                    block.body = block.body[1:] or [ast.Pass()]
            program = ast.unparse(tree)
    except _UNREADABLE:
        pass  # The gates will say what is wrong with it.
    return program
