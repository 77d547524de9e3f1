"""Gives a task's inputs random numbers and words, so that no answer can be learned by heart."""

import ast
import re
from random import Random

from msgspec.structs import replace

from engine.selfplay.programs import UNREADABLE, arguments_of, parse_call
from engine.selfplay.task import Task

_WORDS = """
apple baker cloud dance eagle field glass horse ink jump kite lemon mouse night ocean paper queen rain salt
tiger under voice wind yellow zero bread chair door east fire gold hill iron joy king leaf milk nest oak pen
red sand tree wall year arm box cup dog egg fox hat ice key map net owl pig road ship time
"""
_VOCABULARY = _WORDS.split()
_WORD = re.compile(r"[A-Za-z]{2,}")
_LARGEST_DIGIT = 9
_LARGEST_NUMBER = 20


def redraw(task: Task, rng: Random) -> Task:
    """A draft of the task, with inputs of the same types."""
    return replace(task, inputs=tuple(_redraw(arguments, rng) for arguments in task.inputs), outputs=())


def _redraw(arguments: str, rng: Random) -> str:
    try:
        return arguments_of(_Redrawer(rng).visit(parse_call(arguments)))
    except UNREADABLE:
        return arguments  # The gates will say what is wrong with it.


class _Redrawer(ast.NodeTransformer):
    """Draws integers and words afresh, and may shorten lists. A dict keeps its keys."""

    def __init__(self, rng: Random) -> None:
        self._rng = rng

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        match node.value:
            case bool():
                return node
            case int() as number:
                largest = max(_LARGEST_DIGIT, min(number, _LARGEST_NUMBER))
                return ast.Constant(self._rng.randint(1, largest))
            case str() as text:
                return ast.Constant(_WORD.sub(self._another_word, text))
        return node

    def visit_List(self, node: ast.List) -> ast.AST:
        if len(node.elts) > 2:
            node.elts = node.elts[: self._rng.randint(2, len(node.elts))]
        return self.generic_visit(node)

    def visit_Dict(self, node: ast.Dict) -> ast.Dict:
        node.values = [self.visit(value) for value in node.values]
        return node

    def _another_word(self, old: re.Match[str]) -> str:
        word = self._rng.choice(_VOCABULARY)
        emphatic = word.upper() if old[0].isupper() else word.title()
        return self._rng.choice([word, word, word.title(), emphatic])
