"""Scores a kind's episodes of one step into its two task-role batches."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import trio
from msgspec import Struct

from engine.config import Config, Role, SelfPlay
from engine.messages import Batch, Sample, Update, Weights
from engine.selfplay.bonuses import Bonuses
from engine.selfplay.custom_reward import CustomReward
from engine.selfplay.episode import Episode, Rollout
from engine.selfplay.rewards import advantages, proposer_reward, solver_reward
from engine.selfplay.task import Kind, Task


class Scored(Struct):
    """A task-role batch, with its rollouts in episode order."""

    kind: str
    role: Role
    rollouts: list[Rollout]
    rewards: list[float]
    figures: dict[str, float] = {}  # the means of those that a custom reward reported

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.role}"

    def lag(self, step: int) -> int:
        """How many versions old its oldest token is, when `step` trains on it."""
        return step - min(min(rollout.completion.versions) for rollout in self.rollouts)

    def for_learner(self, play: SelfPlay, peers: Sequence[Scored], last: bool) -> Batch:
        """The batch with its advantages and weights.

        Every batch has the same share of the step's loss, and lambda scales the proposer's. `peers` are the
        step's other batches, which only the global baseline looks at.
        """
        sizes = self._sizes(play)
        role_weight = play.proposer_weight if self.role == "propose" else 1
        scale = role_weight / (2 * len(play.kinds) * sum(sizes))
        samples = []
        for rollout, advantage, size in zip(self.rollouts, self._advantages(play, peers), sizes, strict=True):
            done = rollout.completion
            samples.append(Sample(rollout.prompt, done.tokens, done.logprobs, advantage, weight=scale * size))
        return Batch(self.name, samples, last)

    def _sizes(self, play: SelfPlay) -> list[int]:
        """How much each response counts."""
        if play.weighting == "token":
            return [len(rollout.completion.tokens) for rollout in self.rollouts]
        return [1] * len(self.rollouts)

    def _advantages(self, play: SelfPlay, peers: Sequence[Scored]) -> list[float]:
        rewards = list(self.rewards)
        sizes = self._sizes(play)
        if play.baseline == "global":
            for peer in peers:
                rewards += peer.rewards
                sizes += peer._sizes(play)
            return advantages(rewards, sizes)[: len(self.rewards)]
        # A proposal is alone with its prompt, so even under GRPO it is compared with its batch.
        if play.baseline == "batch" or self.role == "propose":
            return advantages(rewards, sizes)
        by_task = []
        for start in range(0, len(rewards), play.solver_samples):
            task = slice(start, start + play.solver_samples)
            by_task += advantages(rewards[task], sizes[task])
        return by_task


class Scorer:
    """Gives rollouts their rewards: the tiers, then any bonuses, then any custom reward."""

    def __init__(self, config: Config) -> None:
        self._solver_samples = config.selfplay.solver_samples
        self._settings = config.rewards
        self._custom = CustomReward(config.rewards.custom) if config.rewards.custom else None

    async def solver(self, kind: Kind, episodes: Sequence[Episode]) -> Scored:
        scored = [
            (episode, rollout, solver_reward(rollout.correct, self._settings))
            for episode in episodes
            for rollout in episode.solutions[: self._solver_samples]
        ]
        return await self._batch(kind, "solve", scored)

    async def proposer(
        self, kind: Kind, episodes: Sequence[Episode], new: Sequence[bool], pool: Sequence[Task]
    ) -> Scored:
        """`new` says which proposals were valid and no repeat, and `pool` is what they drew from."""

        def score() -> list[tuple[Episode, Rollout, float]]:
            bonuses = Bonuses(self._settings, kind, pool)
            scored = []
            for episode, is_new in zip(episodes, new, strict=True):
                assert episode.proposal is not None
                rate = episode.success_rate()
                reward = proposer_reward(rate, is_new, self._settings)
                if episode.task and rate not in (0, 1) and reward > 0:
                    reward = bonuses.apply(reward, episode.task, episode.proposal.references)
                scored.append((episode, episode.proposal.rollout, reward))
            return scored

        # Measuring programs takes too long for the event loop.
        scored = await trio.to_thread.run_sync(score) if self._settings.has_bonuses else score()
        return await self._batch(kind, "propose", scored)

    async def _batch(self, kind: Kind, role: Role, scored: list[tuple[Episode, Rollout, float]]) -> Scored:
        rollouts = [rollout for _, rollout, _ in scored]
        if not self._custom:
            return Scored(kind.name, role, rollouts, [reward for _, _, reward in scored])
        rewards = await self._custom.apply(kind.name, role, scored)
        reported = defaultdict(list)
        for reward in rewards:
            for name, value in reward.figures.items():
                reported[name].append(value)
        figures = {name: fmean(values) for name, values in reported.items()}
        return Scored(kind.name, role, rollouts, [reward.value for reward in rewards], figures)


class Round(Struct):
    """A kind's episodes of one step, committed and scored."""

    episodes: list[Episode]
    new: list[bool]  # whether each proposal was valid, and no repeat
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
        batches = []
        for played in self.rounds.values():
            if played.proposer:
                batches.append(played.proposer)
            batches.append(played.solver)
        return batches
