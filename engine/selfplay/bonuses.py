"""The proposer's optional rewards for complexity and diversity. The paper tried them and left them out."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from statistics import fmean

from engine.config import Rewards
from engine.selfplay import programs
from engine.selfplay.task import Kind, Task

_FULL_COMPLEXITY = 15


class Bonuses:
    """Adds the bonuses to one kind's rewards. An answer is rare or common in `pool`, the kind's buffer."""

    def __init__(self, settings: Rewards, kind: Kind, pool: Sequence[Task]) -> None:
        self._settings = settings
        self._kind = kind
        self._seen: Counter[str] = Counter()
        if settings.surprise:
            for task in pool:
                self._seen.update(self._answers(task))

    def apply(self, reward: float, task: Task, references: Sequence[Task]) -> float:
        """The reward for a task, with its bonuses."""
        settings = self._settings
        terms = []
        if settings.complexity:
            terms.append(settings.complexity * programs.cognitive_complexity(task.program) / _FULL_COMPLEXITY)
        if settings.halstead:
            terms.append(settings.halstead * programs.halstead(task.program))
        if settings.edit_distance:
            shown = [reference.program for reference in references]
            terms.append(settings.edit_distance * programs.edit_distance(task.program, shown))
        if settings.surprise:
            terms.append(settings.surprise * self._surprise(task))
        if not terms:
            return reward
        capped = [min(term, settings.bonus_cap) for term in terms]
        bonus = sum(capped) if settings.combine.endswith("sum") else prod(capped)
        return reward + bonus if settings.combine.startswith("add") else reward * bonus

    def _answers(self, task: Task) -> Sequence[str]:
        return task.inputs if self._kind.answers_input else task.outputs

    def _surprise(self, task: Task) -> float:
        return 1 - fmean(self._seen[answer] for answer in self._answers(task)) / max(1, self._seen.total())
