"""Deals a batch's samples into micro-batches of like cost. Samples of one prompt stay together."""

import math
from collections.abc import Callable, Iterator, Sequence

from engine.messages import Sample
from engine.model.shape import Shape

# Samples with the same prompt.
Group = list[Sample]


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


def one_by_one(samples: Sequence[Sample], ranks: int, cost: Callable[[Group], float]) -> list[list[Group]]:
    """As `split`, but with each sample in a micro-batch of its own."""
    micro_batches = [[group] for group in sorted(([sample] for sample in samples), key=cost, reverse=True)]
    return micro_batches + [[] for _ in range(-len(samples) % ranks)]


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
