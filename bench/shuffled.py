"""A control for `rewards.custom`: rewards of the usual sizes, which say nothing of their rollouts."""

from collections import defaultdict, deque
from random import Random

from azr import Episode, Role, Rollout

_REMEMBERED = 256
_recent: dict[tuple[str, Role], deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
_rng = Random(0)


def reward(kind: str, role: Role, episode: Episode, rollout: Rollout, reward: float) -> float:
    """The true reward of another recent rollout of this kind and role."""
    others = _recent[kind, role]
    drawn = _rng.choice(others) if others else 0.0
    others.append(reward)
    return drawn
