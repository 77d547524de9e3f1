"""Packs samples end to end into micro-batches. Samples of one prompt share a single copy of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from engine.messages import Sample
from engine.model.attention import Causal
from engine.model.shape import Shape

# Samples with the same prompt.
Group = list[Sample]

# Costs nothing, but takes a rank that has no sample through the collectives that the others run.
_FILLER = Sample(prompt=[0], tokens=[0], logprobs=[0.0], advantage=0.0, weight=0.0)


@dataclass
class Pack:
    """One pass of the model over T tokens, of which R predict a response token."""

    tokens_T: Tensor
    positions_T: Tensor
    attend: Causal
    rows_R: Tensor
    targets_R: Tensor
    sampled_logprobs_R: Tensor
    advantages_R: Tensor
    weights_R: Tensor
    empty: bool  # whether it holds only filler


def size(group: Group) -> int:
    """The tokens that a group takes up in a pass."""
    return len(group[0].prompt) - 1 + sum(len(sample.tokens) for sample in group)


def flops(shape: Shape, lora_rank: int, group: Group) -> float:
    """The cost of training on a group. Attention makes a long sample cost more than its tokens."""
    return shape.training_flops(len(group[0].prompt), [len(sample.tokens) for sample in group], lora_rank)


def split(
    samples: Sequence[Sample], budget: int, ranks: int, cost: Callable[[Group], float] = size
) -> list[list[Group]]:
    """Micro-batches of like cost, as many for each rank. Only a lone sample may pass the token budget."""
    groups = sorted(_groups(samples, budget), key=cost, reverse=True)
    tokens = sum(min(size(group), budget) for group in groups)
    count = ranks * math.ceil(tokens / (budget * ranks))
    while (micro_batches := _deal(groups, count, budget, cost)) is None:
        count += ranks
    # Neighbours run at the same time, on different ranks, so they should take as long.
    return sorted(micro_batches, key=lambda dealt: sum(map(cost, dealt)), reverse=True)


def _deal(
    groups: Sequence[Group], count: int, budget: int, cost: Callable[[Group], float]
) -> list[list[Group]] | None:
    """Gives each group to the cheapest of `count` micro-batches that has room. None: one fits nowhere."""
    micro_batches: list[list[Group]] = [[] for _ in range(count)]
    loads = [0] * count
    costs = [0.0] * count
    for group in groups:
        tokens = size(group)
        fitting = [index for index, load in enumerate(loads) if not load or load + tokens <= budget]
        if not fitting:
            return None
        cheapest = min(fitting, key=lambda index: costs[index])
        micro_batches[cheapest].append(group)
        loads[cheapest] += tokens
        costs[cheapest] += cost(group)
    return micro_batches


def _groups(samples: Sequence[Sample], budget: int) -> Iterator[Group]:
    """Gathers samples by prompt, and starts another group where one would pass the budget."""
    open_groups: dict[tuple[int, ...], Group] = {}
    for sample in samples:
        group = open_groups.setdefault(tuple(sample.prompt), [])
        if group and size(group) + len(sample.tokens) > budget:
            yield group.copy()
            group.clear()
        group.append(sample)
    yield from open_groups.values()


def pack(groups: Sequence[Group], device: torch.device) -> Pack:
    """Lays groups out for one pass. A prompt's last token opens each of its responses, so it is repeated."""
    tokens: list[int] = []
    positions: list[int] = []
    rows: list[int] = []
    queries: list[int] = []
    keys: list[int] = []
    key_index: list[int] = []
    samples = []
    for group in groups or [[_FILLER]]:
        *shared, opener = group[0].prompt
        prefix = range(len(tokens), len(tokens) + len(shared))
        tokens += shared
        positions += range(len(shared))
        for index, sample in enumerate(group):
            own = range(len(tokens), len(tokens) + len(sample.tokens))
            tokens += [opener, *sample.tokens[:-1]]
            positions += range(len(shared), len(shared) + len(own))
            rows += own
            # The first response runs on from the prompt; the others only look back at it.
            queries.append(len(own) + (0 if index else len(shared)))
            keys.append(len(shared) + len(own))
            key_index += chain(prefix, own)
        samples += group

    def ints(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    def floats(values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=device)

    lengths = ints([len(sample.tokens) for sample in samples])
    return Pack(
        tokens_T=ints(tokens),
        positions_T=ints(positions),
        attend=Causal(queries, device, keys, None if keys == queries else ints(key_index)),
        rows_R=ints(rows),
        targets_R=ints([token for sample in samples for token in sample.tokens]),
        sampled_logprobs_R=floats([logprob for sample in samples for logprob in sample.logprobs]),
        advantages_R=floats([sample.advantage for sample in samples]).repeat_interleave(lengths),
        weights_R=floats([s.weight / len(s.tokens) for s in samples]).repeat_interleave(lengths),
        empty=not groups,
    )
