"""The proposer's optional rewards for complexity and diversity. The paper tried them and left them out."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod
from statistics import fmean

from engine.config import Rewards
from engine.selfplay import programs
from engine.selfplay.task import Kind, Task

_FULL_COMPLEXITY = 15


class Bonuses:
    """`pool` is the buffer that the proposals drew from, against which an answer is rare or common."""

    def __init__(self, settings: Rewards, kind: Kind, pool: Sequence[Task]) -> None:
        self._settings = settings
        self._kind = kind
        self._seen = Counter(answer for task in pool if settings.surprise for answer in self._answers(task))

    def apply(self, reward: float, task: Task, references: Sequence[Task]) -> float:
        settings = self._settings
        measures: list[tuple[float, Callable[[str], float]]] = [
            (settings.complexity, lambda program: programs.cognitive_complexity(program) / _FULL_COMPLEXITY),
            (settings.halstead, programs.halstead),
            (
                settings.edit_distance,
                lambda program: programs.edit_distance(program, [r.program for r in references]),
            ),
            (settings.surprise, lambda _: self._surprise(task)),
        ]
        terms = [
            min(weight * measure(task.program), settings.bonus_cap) for weight, measure in measures if weight
        ]
        if not terms:
            return reward
        bonus = sum(terms) if settings.combine.endswith("sum") else prod(terms)
        return reward + bonus if settings.combine.startswith("add") else reward * bonus

    def _answers(self, task: Task) -> Sequence[str]:
        return task.inputs if self._kind.answers_input else task.outputs

    def _surprise(self, task: Task) -> float:
        return 1 - fmean(self._seen[answer] for answer in self._answers(task)) / max(1, self._seen.total())
