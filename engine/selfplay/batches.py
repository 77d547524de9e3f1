"""Scores a kind's episodes of one step into its two task-role batches."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from engine.config import Config
from engine.messages import Batch, Sample, Update, Weights
from engine.selfplay.episode import Episode, Rollout
from engine.selfplay.rewards import advantages, proposer_reward, solver_reward

Role = Literal["propose", "solve"]


class Scored(Struct):
    """A task-role batch, with its rollouts in episode order."""

    kind: str
    role: Role
    rollouts: list[Rollout]
    rewards: list[float]

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.role}"

    def lag(self, step: int) -> int:
        """How many versions old its oldest token is, when `step` trains on it."""
        return step - min(min(rollout.completion.versions) for rollout in self.rollouts)

    def for_learner(self, config: Config, last: bool) -> Batch:
        """Every batch has the same share of the step's loss, and lambda scales the proposer's."""
        play = config.selfplay
        sizes = [len(r.completion.tokens) if play.weighting == "token" else 1 for r in self.rollouts]
        total = sum(sizes)
        shares = [size / total for size in sizes]
        scale = (play.proposer_weight if self.role == "propose" else 1) / (2 * len(play.kinds))
        samples = [
            Sample(r.prompt, r.completion.tokens, r.completion.logprobs, advantage, scale * share)
            for r, advantage, share in zip(
                self.rollouts, advantages(self.rewards, shares), shares, strict=True
            )
        ]
        return Batch(self.name, samples, last)


def score_solver(kind: str, episodes: Sequence[Episode], config: Config) -> Scored:
    rollouts = [r for episode in episodes for r in episode.solutions[: config.selfplay.solver_samples]]
    return Scored(kind, "solve", rollouts, [solver_reward(r.correct, config.rewards) for r in rollouts])


def score_proposer(kind: str, episodes: Sequence[Episode], new: Sequence[bool], config: Config) -> Scored:
    rewards = [
        proposer_reward(episode.success_rate(), is_new, config.rewards)
        for episode, is_new in zip(episodes, new, strict=True)
    ]
    return Scored(kind, "propose", [episode.proposal.rollout for episode in episodes], rewards)


class Round(Struct):
    """A kind's episodes of one step, committed and scored."""

    episodes: list[Episode]
    new: list[bool]  # whether each proposal added a task to the buffer
    proposer: Scored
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
