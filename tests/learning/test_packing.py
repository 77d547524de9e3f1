import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.learning.packing import pack, split
from engine.messages import Sample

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
