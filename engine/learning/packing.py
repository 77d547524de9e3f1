"""Packs a micro-batch's samples end to end. Samples of one prompt share a single copy of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from engine.learning.dealing import Group
from engine.messages import Sample
from engine.model.attention import Causal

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

    return Pack(
        tokens_T=ints(tokens),
        positions_T=ints(positions),
        attend=Causal(queries, device, keys, None if keys == queries else ints(key_index)),
        rows_R=ints(rows),
        targets_R=ints([token for sample in samples for token in sample.tokens]),
        sampled_logprobs_R=floats([logprob for sample in samples for logprob in sample.logprobs]),
        advantages_R=floats([sample.advantage for sample in samples for _ in sample.tokens]),
        weights_R=floats([sample.weight / len(sample.tokens) for sample in samples for _ in sample.tokens]),
        empty=not groups,
    )
