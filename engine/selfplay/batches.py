"""Scores a kind's episodes of one step into its two task-role batches."""

import math
from collections.abc import Sequence

from msgspec import Struct

from engine.config import Config, Role, SelfPlay
from engine.errors import AzrError
from engine.messages import Batch, Sample, Update, Weights
from engine.selfplay.bonuses import Bonuses
from engine.selfplay.episode import Episode, Rollout
from engine.selfplay.plugins import CustomReward, resolve
from engine.selfplay.rewards import advantages, proposer_reward, solver_reward
from engine.selfplay.task import Kind, Task


class Scored(Struct):
    """A task-role batch, with its rollouts in episode order."""

    kind: str
    role: Role
    rollouts: list[Rollout] = []
    rewards: list[float] = []

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.role}"

    def lag(self, step: int) -> int:
        """How many versions old its oldest token is, when `step` trains on it."""
        return step - min(min(rollout.completion.versions) for rollout in self.rollouts)

    def for_learner(self, play: SelfPlay, peers: Sequence["Scored"], last: bool) -> Batch:
        """Every batch has the same share of the step's loss, and lambda scales the proposer's.

        `peers` are the step's other batches, which only the global baseline looks at.
        """
        sizes = self._sizes(play)
        scale = (play.proposer_weight if self.role == "propose" else 1) / (2 * len(play.kinds) * sum(sizes))
        samples = [
            Sample(r.prompt, r.completion.tokens, r.completion.logprobs, advantage, scale * size)
            for r, advantage, size in zip(self.rollouts, self._advantages(play, peers), sizes, strict=True)
        ]
        return Batch(self.name, samples, last)

    def _sizes(self, play: SelfPlay) -> list[int]:
        return [len(r.completion.tokens) if play.weighting == "token" else 1 for r in self.rollouts]

    def _advantages(self, play: SelfPlay, peers: Sequence["Scored"]) -> list[float]:
        rewards = self.rewards
        sizes = self._sizes(play)
        if play.baseline == "global":
            rewards = rewards + [reward for peer in peers for reward in peer.rewards]
            sizes += [size for peer in peers for size in peer._sizes(play)]
        # A proposal is alone with its prompt, so even under GRPO it is compared with its batch.
        width = play.solver_samples if play.baseline == "task" and self.role == "solve" else len(rewards)
        groups = [slice(start, start + width) for start in range(0, len(rewards), width)]
        return [z for group in groups for z in advantages(rewards[group], sizes[group])][: len(self.rewards)]


class Scorer:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._tiers = config.rewards
        tiers = config.rewards
        self._custom: CustomReward | None = resolve(tiers.custom, "rewards.custom") if tiers.custom else None
        # Whether scoring may take long enough to belong off the event loop.
        self.costly = any(
            (tiers.custom, tiers.complexity, tiers.halstead, tiers.edit_distance, tiers.surprise)
        )

    def solver(self, kind: Kind, episodes: Sequence[Episode]) -> Scored:
        batch = Scored(kind.name, "solve")
        for episode in episodes:
            for rollout in episode.solutions[: self._config.selfplay.solver_samples]:
                self._add(batch, episode, rollout, solver_reward(rollout.correct, self._tiers))
        return batch

    def proposer(
        self, kind: Kind, episodes: Sequence[Episode], new: Sequence[bool], pool: Sequence[Task]
    ) -> Scored:
        batch = Scored(kind.name, "propose")
        bonuses = Bonuses(self._tiers, kind, pool)
        for episode, is_new in zip(episodes, new, strict=True):
            assert episode.proposal is not None
            rate = episode.success_rate()
            reward = proposer_reward(rate, is_new, self._tiers)
            if episode.task and rate not in (0, 1) and reward > 0:
                reward = bonuses.apply(reward, episode.task, episode.proposal.references)
            self._add(batch, episode, episode.proposal.rollout, reward)
        return batch

    def _add(self, batch: Scored, episode: Episode, rollout: Rollout, reward: float) -> None:
        if self._custom:
            reward = self._custom(batch.kind, batch.role, episode, rollout, reward)
            if not isinstance(reward, int | float) or not math.isfinite(reward):
                raise AzrError(f"rewards.custom returned {reward!r}, which is not a finite number.")
        batch.rollouts.append(rollout)
        batch.rewards.append(reward)


class Round(Struct):
    """A kind's episodes of one step, committed and scored."""

    episodes: list[Episode]
    new: list[bool]  # whether each proposal added a task to the buffer
    proposer: Scored | None  # None only with proposing off
    solver: Scored
    buffer_size: int


class Outcome(Struct):
    """A finished step. `seconds` have passed since the one before it finished."""

    step: int
    rounds: dict[str, Round]
    update: Update
    weights: Weights
    seconds: float
    sync_seconds: float
    fresh_mismatch: float

    def batches(self) -> list[Scored]:
        return [
            batch for played in self.rounds.values() for batch in (played.proposer, played.solver) if batch
        ]
