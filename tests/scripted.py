"""Replies for a scripted model."""

from engine.selfplay.kinds import KINDS
from engine.selfplay.task import Task

EMPTY = dict.fromkeys(KINDS, ())
REVERSER = Task("def f(s):\n    return ' '.join(w[::-1] for w in s.split(' '))", ("'ab'",), ("'ba'",))


def tagged(answer):
    return f"Let me see.</think>\n<answer>{answer}</answer>"


def triplet(body, arguments):
    return tagged(f"```python\ndef f(x):\n    return {body}\n```\n```input\n{arguments}\n```")
