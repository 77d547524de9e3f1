"""The share of a node's time that is useful work, the same way for a real run and a simulated one.

Useful work is training, first prefills, and the part of decoding that grows with the batch. Waiting,
collectives, reading the weights for each pass, syncs and repeated prefills are not. It cannot be timed apart,
so a step's tokens are priced at the planner's costs.
"""

from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from engine.config import Config
from engine.node.cards import Card
from engine.planning.costs import LEARNER_MFU, Hardware, PassCosts, pass_costs
from engine.selfplay.batches import Outcome
from engine.selfplay.episode import Rollout

_WAVES = 3  # Steps end in waves of max_lag + 1, so a share is taken over whole ones.


class UsefulWork:
    """Adds up a run's useful work. Unless the card's speed is `known`, the learner's rate gives it."""

    def __init__(self, config: Config, hardware: Hardware, known: bool) -> None:
        self._config = config
        self._hardware = hardware
        self._card = hardware.card
        self._known = known
        self._recent: deque[tuple[float, float]] = deque(maxlen=_WAVES * (config.max_lag + 1))

        ranks = config.learner.ranks or 1
        placement = hardware.place(config)
        if hardware.gpus:
            width = config.sampler.tensor_parallel or 1
            sampling = 0 if config.takes_turns else width * len(config.sampler.urls or placement.samplers)
            self._learner_devices: float = ranks
            self._devices = max(hardware.gpus, ranks + sampling)  # Some may be on other nodes.
        else:
            self._learner_devices = ranks * hardware.speeds(config).learner
            self._devices = hardware.cores

    def add(self, outcome: Outcome) -> float:
        """Counts a step, and returns the useful share of the last few."""
        self._recent.append((self.seconds(outcome), outcome.seconds))
        useful, elapsed = map(sum, zip(*self._recent, strict=True))
        return float(min(1, useful / elapsed))

    def seconds(self, outcome: Outcome) -> float:
        """How long all the devices together would take over a step's useful work."""
        update = outcome.update
        learning = update.busy_seconds * self._learner_devices
        if not self._known and update.flops:  # A step may have had no sample with an advantage.
            self._card = _scaled(self._hardware.card, update.flops / learning / LEARNER_MFU)
        card = self._card
        # A slow learner earns no more than one at the assumed rate.
        useful = min(learning, update.flops / (LEARNER_MFU * card.flops))
        costs = pass_costs(self._config, self._hardware.shape, card)
        for played in outcome.rounds.values():
            for episode in played.episodes:
                useful += _request_seconds(costs, episode.solutions)
                if episode.proposal:
                    useful += _request_seconds(costs, [episode.proposal.rollout])
        return useful / self._devices


def _scaled(card: Card, flops: float) -> Card:
    return replace(card, flops=flops, bandwidth=card.bandwidth * flops / card.flops)


def _request_seconds(costs: PassCosts, rollouts: Sequence[Rollout]) -> float:
    """The useful work in samples of one prompt."""
    prompt = len(rollouts[0].prompt)
    lengths = [len(rollout.completion.tokens) for rollout in rollouts]
    decoding = sum(length * (costs.row + (prompt + length / 2) * costs.cached) for length in lengths)
    return prompt * costs.prefill + decoding
