"""Keys and values of running requests. A prompt's are stored once, and read once for all of its samples.

Shapes, beside those of `engine.model.loading`: G prompts of up to P tokens, with up to N samples each;
R samples in all, of up to L tokens; Q query heads to a key head.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.model.attention import Causal
from engine.model.loading import Attend
from engine.model.shape import Shape
from engine.node.sampler_memory import CACHE_HEADROOM


class KVCache:
    """Padded keys and values for a list of sequences, in fp32 so that attention scores are too."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.data = torch.zeros(shape.layers, 2, 0, shape.key_heads, 0, shape.head_size, device=device)
        self.lengths: list[int] = []

    def resize(self, lengths: list[int]) -> None:
        """Makes room for these lengths. Sequences may grow, and new ones may follow the old."""
        layers, _, rows, heads, width, head_size = self.data.shape
        if len(lengths) > rows or max(lengths) > width:
            rows = int(CACHE_HEADROOM * len(lengths))
            width = int(CACHE_HEADROOM * max(lengths)) + 8
            held = self.data[:, :, : len(self.lengths), :, : self.longest]
            self.data = self.data.new_zeros(layers, 2, rows, heads, width, head_size)
            self.data[:, :, : len(self.lengths), :, : self.longest] = held
        self.lengths = lengths

    def remove(self, index: int) -> None:
        """Drops a sequence. The last one takes its place, so that rows stay dense."""
        length = self.lengths.pop()
        if index < len(self.lengths):
            self.data[:, :, index, :, :length] = self.data[:, :, len(self.lengths), :, :length]
            self.lengths[index] = length

    @property
    def longest(self) -> int:
        return max(self.lengths, default=0)

    def view(self) -> tuple[Tensor, Tensor]:
        """What is in use, and a bias for each sequence that hides its padding."""
        lengths = torch.tensor(self.lengths, device=self.data.device)
        padding = torch.arange(self.longest, device=self.data.device) >= lengths[:, None]
        bias = torch.where(padding, -torch.inf, 0.0)
        return self.data[:, :, : len(self.lengths), :, : self.longest], bias


def prefill(prompts: KVCache, lengths: Sequence[int]) -> Attend:
    """Attention over new prompts that lie end to end. It adds them to the cache."""
    first = len(prompts.lengths)
    device = prompts.data.device
    prompts.resize([*prompts.lengths, *lengths])
    causal = Causal(lengths, device)
    rows = []
    for row, length in enumerate(lengths, first):
        rows += [row] * length
    rows_T = torch.tensor(rows, device=device)
    columns_T = torch.cat([torch.arange(length, device=device) for length in lengths])

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        prompts.data[layer, 0, rows_T, :, columns_T] = key.float()
        prompts.data[layer, 1, rows_T, :, columns_T] = value.float()
        return causal(layer, query, key, value, scale)

    return attend


def decode(prompts: KVCache, samples: KVCache, owners: Sequence[int]) -> Attend:
    """Attention for one more token of every sample, where sample i follows prompt `owners[i]`."""
    device = samples.data.device
    rows_R = torch.arange(len(owners), device=device)
    columns_R = torch.tensor(samples.lengths, device=device)
    samples.resize([length + 1 for length in samples.lengths])
    shared, shared_bias_GP = prompts.view()
    own, own_bias_RL = samples.view()
    taken = [0] * len(prompts.lengths)
    slots = []  # each sample's number among those of its prompt
    for owner in owners:
        slots.append(taken[owner])
        taken[owner] += 1
    owners_R = torch.tensor(owners, device=device)
    slots_R = torch.tensor(slots, device=device)
    bias_R11S = torch.cat([shared_bias_GP[owners_R], own_bias_RL], -1)[:, None, None]
    G = len(taken)
    N = max(taken)
    P = prompts.longest

    def by_prompt(x_RKQX: Tensor, matrix_GKXY: Tensor) -> Tensor:
        """Multiplies each sample by its prompt's matrix, in one product for all that prompt's samples."""
        _, K, Q, X = x_RKQX.shape
        grouped_GKNQX = x_RKQX.new_zeros(G, K, N, Q, X)
        grouped_GKNQX[owners_R, :, slots_R] = x_RKQX
        return (grouped_GKNQX.view(G, K, N * Q, X) @ matrix_GKXY).view(G, K, N, Q, -1)[owners_R, :, slots_R]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        shared_keys, shared_values = shared[layer]
        own_keys, own_values = own[layer]
        own_keys[rows_R, :, columns_R] = key.float()
        own_values[rows_R, :, columns_R] = value.float()
        R, K, D = key.shape
        query_RKQD = query.float().reshape(R, K, -1, D) * (scale or D**-0.5)
        scores_RKQS = torch.cat([by_prompt(query_RKQD, shared_keys.mT), query_RKQD @ own_keys.mT], -1)
        probs_RKQS = scores_RKQS.add_(bias_R11S).softmax(-1)
        output_RKQD = by_prompt(probs_RKQS[..., :P], shared_values)
        output_RKQD += probs_RKQS[..., P:] @ own_values
        return output_RKQD.view(R, -1, D).to(query.dtype)

    return attend
