"""Reads the text of programs, without running them: to tidy them, and to measure them."""

import ast
import importlib
import io
import re
import tokenize
import warnings
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from statistics import fmean

from rapidfuzz.distance import Levenshtein
lazy from radon.complexity import cc_visit
lazy from radon.metrics import h_visit

_MOST_DEPTH = 200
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


def with_values(arguments: str, program: str) -> str:
    """The arguments, with each variable replaced by what the program last assigns to it at its top level."""
    try:
        call = parse_call(arguments)
        values = {}
        for statement in parse(program).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    values[name] = value
        places = [place for place, node in enumerate(call.args) if getattr(node, "id", None) in values]
        for place in places:
            call.args[place] = values[ast.unparse(call.args[place])]
        return arguments_of(call) if places else arguments
    except UNREADABLE:
        return arguments  # The gates will say what is wrong with it.


def with_entry_point(program: str, arguments: str) -> tuple[str, str]:
    """The program and its input, with the one function that no other uses renamed to `f`, if none is."""
    try:
        tree = parse(program)
        name = _entry_point(tree)
        if name is None:
            return program, arguments
        arguments = re.sub(rf"^{name}\(", "f(", arguments)
        renamed = _with_calls_renamed(program, name)
        if "f" not in _names(tree) and name not in _names(parse(renamed)):
            return renamed, arguments
        return f"{program}\n\nf = {name}", arguments  # Renaming its calls alone would break it.
    except UNREADABLE:
        return program, arguments


def _entry_point(tree: ast.Module) -> str | None:
    """The one top-level function that no other uses, unless something is named `f` already."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    assigns_f = any("f" in _names(target) for node in tree.body for target in getattr(node, "targets", ()))
    unused = set(functions)
    for name, function in functions.items():
        unused -= _names(function) - {name}
    return None if "f" in functions or assigns_f or len(unused) != 1 else unused.pop()


def _with_calls_renamed(program: str, name: str) -> str:
    """The program with a top-level function, and its calls, named `f`. Strings and methods stay."""
    lines = io.StringIO(program).readlines()
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        tokens = list(tokenize.generate_tokens(iter(lines).__next__))
    for before, token, after in reversed(list(zip(tokens, tokens[1:], tokens[2:], strict=False))):
        is_method = before.string == "." or (before.string == "def" and before.start[1] > 0)
        is_called_or_defined = after.string == "(" or before.string == "def"
        if token.string == name and is_called_or_defined and not is_method:
            row, column = token.start
            lines[row - 1] = f"{lines[row - 1][:column]}f{lines[row - 1][column + len(name) :]}"
    return "".join(lines)


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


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
    if _is_deeper(parse(program), _MOST_DEPTH):  # complexipy would overflow its stack, and end the process.
        return 0.0
    return float(complexipy.code_complexity(program).complexity)


def _is_deeper(tree: ast.AST, depth: int) -> bool:
    level = [tree]
    for _ in range(depth):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return False
    return True


@_or_zero
def halstead(program: str) -> float:
    """From 0 to 1: a blend of Halstead's effort and volume with the largest cyclomatic complexity."""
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
