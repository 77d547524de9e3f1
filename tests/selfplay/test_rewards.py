"""The worked examples of the lesson on which azr's defaults are based, and the batches built from them."""

from statistics import fmean, pstdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import Config, Rewards, SelfPlay
from engine.messages import Completion
from engine.selfplay.batches import Scored
from engine.selfplay.episode import Rollout
from engine.selfplay.rewards import advantages, proposer_reward, solver_reward


@pytest.mark.parametrize(
    ("right", "reward"), [*enumerate([0, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125, 0])]
)
def test_learnability_by_right_probes_of_eight(right, reward):
    assert proposer_reward(right / 8, True, Rewards()) == reward


def test_the_three_tiers():
    assert [solver_reward(verdict, Rewards()) for verdict in (True, False, None)] == [1, -0.5, -1]
    assert proposer_reward(None, False, Rewards()) == -1


def test_a_repeat_is_like_any_other_task_unless_it_has_a_tier():
    assert proposer_reward(0.25, False, Rewards()) == 0.75
    tiers = Rewards(repeated=-2, trivial=-3, unsolved=-4)
    cases = [(0.25, False), (1, True), (0, True), (None, False)]
    assert [proposer_reward(rate, new, tiers) for rate, new in cases] == [-2, -3, -4, -1]


@pytest.mark.parametrize(
    ("mean", "deviation", "advantage"), [(0.6, 0.25, 1.6), (0.8, 0.1, 2.0), (0.3, 0.4, 1.75)]
)
def test_the_advantage_of_a_reward_of_1_depends_on_its_batch(mean, deviation, advantage):
    # A batch of ten with that mean and deviation: 1, its mirror image, and four pairs that make up the rest.
    rest = ((5 * deviation**2 - (1 - mean) ** 2) / 4) ** 0.5
    rewards = [1, 2 * mean - 1, *[mean + rest, mean - rest] * 4]
    assert (fmean(rewards), pstdev(rewards)) == pytest.approx((mean, deviation))
    assert advantages(rewards, [0.1] * 10)[0] == pytest.approx(advantage)


@given(st.lists(st.sampled_from([-1, -0.5, 0, 0.1, 0.875, 1]), min_size=2, max_size=64))
def test_advantages_are_standard_or_all_zero(rewards):
    result = advantages(rewards, [1 / len(rewards)] * len(rewards))
    if len(set(rewards)) == 1:
        assert set(result) == {0}
    else:
        assert (fmean(result), pstdev(result)) == pytest.approx((0, 1), abs=1e-9)


@pytest.mark.parametrize(
    ("role", "settings", "weights", "expected"),
    [
        ("solve", {"proposer_weight": 3}, [1 / 12, 1 / 12], [1, -1]),
        ("propose", {"proposer_weight": 3}, [3 / 12, 3 / 12], [1, -1]),
        ("solve", {"weighting": "token"}, [0.2 / 6, 0.8 / 6], [2, -0.5]),
    ],
)
def test_each_batch_carries_a_sixth_of_the_loss(role, settings, weights, expected):
    rollouts = [Rollout([1], Completion([2] * n, [0.0] * n, [0] * n, False), "") for n in (1, 4)]
    config = Config("none", selfplay=SelfPlay(**settings))
    samples = (
        Scored("deduction", role, rollouts, [1, -1]).for_learner(config.selfplay, [], last=False).samples
    )
    assert [sample.weight for sample in samples] == pytest.approx(weights)
    assert [sample.advantage for sample in samples] == pytest.approx(expected)
