"""The three-tier reward, learnability, and TRR++."""

from collections.abc import Sequence
from math import fsum, sqrt

from engine.config import Rewards


def solver_reward(correct: bool | None, tiers: Rewards) -> float:
    """A solution's reward. `correct` is None for a response from which no answer could be read."""
    if correct is None:
        return tiers.malformed
    return tiers.correct if correct else tiers.wrong


def proposer_reward(success_rate: float | None, new: bool, tiers: Rewards) -> float:
    """A proposal's reward: most for the hardest task that a probe solves. An invalid one has no rate."""
    if success_rate is None:
        return tiers.invalid
    if not new and tiers.repeated is not None:
        return tiers.repeated
    if success_rate == 0:
        return tiers.unsolved
    if success_rate == 1:
        return tiers.trivial
    return 1 - success_rate


def advantages(rewards: Sequence[float], sizes: Sequence[float]) -> list[float]:
    """TRR++: z-scores within one task-role batch, in which each response counts by its size."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    total = fsum(sizes)
    shares = [size / total for size in sizes]
    mean = fsum(share * reward for share, reward in zip(shares, rewards, strict=True))
    variance = fsum(share * (reward - mean) ** 2 for share, reward in zip(shares, rewards, strict=True))
    return [(reward - mean) / sqrt(variance) for reward in rewards]
