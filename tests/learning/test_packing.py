from functools import partial

import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.learning.dealing import flops, split
from engine.learning.packing import pack
from engine.messages import Sample
from engine.model.shape import QWEN
from engine.sampling.sglang.sender import fill_buckets

CPU = torch.device("cpu")


def sample(prompt_length, length):
    return Sample([prompt_length] * prompt_length, [0] * length, [0.0] * length, 1.0, 1.0)


@given(
    st.lists(st.builds(sample, st.integers(1, 12), st.integers(1, 40)), min_size=1, max_size=30),
    st.integers(1, 100),
    st.integers(1, 4),
)
def test_every_sample_is_packed_once_and_within_the_budget(samples, budget, ranks):
    micro_batches = split(samples, budget, ranks)
    assert len(micro_batches) % ranks == 0
    packed = [[s for group in groups for s in group] for groups in micro_batches]
    assert sorted(id(s) for some in packed for s in some) == sorted(map(id, samples))
    for groups, some in zip(micro_batches, packed, strict=True):
        assert len(pack(groups, CPU).tokens_T) <= budget or len(some) == 1


def test_a_shared_prompt_is_run_once():
    [groups] = split([sample(100, 5) for _ in range(8)], 1000, 1)
    assert len(pack(groups, CPU).tokens_T) == 99 + 8 * 5


def test_ranks_are_balanced_by_cost_and_not_by_tokens():
    def sample(first, length):
        return Sample([first], [0] * length, [0.0] * length, 0.0, 0.0)

    cost = partial(flops, QWEN["1.5B"], 0)
    samples = [sample(0, 14000), *(sample(first, 200) for first in range(1, 101))]
    long, short = (sum(map(cost, groups)) for groups in split(samples, 30000, 2, cost))
    assert long / short < 1.02
    long, short = sorted(sum(map(cost, groups)) for groups in split(samples, 30000, 2))[::-1]
    assert long / short > 1.2


def test_buckets_keep_their_order_and_only_a_lone_tensor_passes_the_limit():
    buckets = fill_buckets({"a": [2, 3], "b": [4], "c": [1], "d": [5, 5], "e": [1]}, limit=10)
    assert ["".join(bucket) for bucket in buckets] == ["ab", "c", "d", "e"]
