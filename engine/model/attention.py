"""Causal attention over a row of tokens in which several runs lie end to end.

Shapes: T queries, S keys, H query heads, K key heads, Q query heads to a key head, D the head size.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from engine.model.memory import KEYS_PER_TOKEN

# Pairs of a query and a key for which a CPU does best with plain bf16 products. With fewer, compiling
# kernels for each new length costs more than they save. With more, the scores take too much memory.
_PLAIN_PAIRS = range(96**2, 1024**2)
# A CPU's kernel skips hidden keys only 512 at a time. Runs of these lengths gain a fifth from finer blocks.
_BLOCKED_LENGTHS = range(160, 1024)
_BLOCK_QUERIES = 80


class Causal:
    """Attention over runs of tokens that lie end to end, with no padding and no mask between runs.

    Run i has `queries[i]` tokens. They are the last of its `keys[i]` keys, which `key_index` picks from the
    row, so that several runs can follow one prompt. Without it, a run sees itself alone.
    """

    def __init__(
        self,
        queries: Sequence[int],
        device: torch.device,
        keys: Sequence[int] | None = None,
        key_index: Tensor | None = None,
    ) -> None:
        self._queries = list(queries)
        self._keys = list(keys or queries)
        self._key_index = key_index
        self._device = device
        self._starts = [
            torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)
            for sizes in (self._queries, self._keys)
        ]

    def __call__(
        self, _layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if not _is_gpu(self._device) or sum(self._keys) <= KEYS_PER_TOKEN * len(query):
            return self._attend(query, key, value, scale, window)
        # Many short runs after a long prompt. A part's keys are dropped, and gathered again for its gradient.
        queries = query.split([sum(part._queries) for part in self._parts])
        outputs = [
            checkpoint(
                part._attend, own, key, value, scale, window, use_reentrant=False, preserve_rng_state=False
            )
            for part, own in zip(self._parts, queries, strict=True)
        ]
        return torch.cat(outputs)

    @cached_property
    def _parts(self) -> list[Causal]:
        """The same runs, divided so that no part has more keys than the memory plan allows."""
        assert self._key_index is not None
        spans = list(_spans(self._keys, limit=KEYS_PER_TOKEN * sum(self._queries)))
        indices = self._key_index.split([sum(self._keys[span]) for span in spans])
        return [
            Causal(self._queries[span], self._device, self._keys[span], index)
            for span, index in zip(spans, indices, strict=True)
        ]

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if self._key_index is not None:
            key = key.index_select(0, self._key_index)
            value = value.index_select(0, self._key_index)
        on_gpu = _is_gpu(self._device)
        if on_gpu and query.dtype == torch.bfloat16:
            return self._flash(query, key, value, scale, window)
        attend_run = _attend_run_on_gpu if on_gpu else _attend_run_on_cpu
        runs = zip(query.split(self._queries), key.split(self._keys), value.split(self._keys), strict=True)
        return torch.cat([attend_run(*run, scale, window) for run in runs])

    def _flash(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """All runs in one kernel, which needs a GPU and bf16."""
        from torch.nn.attention.varlen import varlen_attn

        longest = max(self._queries), max(self._keys)
        query_starts, key_starts = self._starts
        output = varlen_attn(
            query,
            key,
            value,
            query_starts,
            key_starts,
            *longest,
            scale=scale,
            window_size=(window - 1 if window and window < max(self._keys) else -1, 0),
            enable_gqa=True,
        )
        assert isinstance(output, Tensor)
        return output


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _spans(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Divides `sizes`, in order, into spans whose sums are within `limit`."""
    start = 0
    total = 0
    for index, size in enumerate(sizes):
        if total + size > limit:
            yield slice(start, index)
            start = index
            total = 0
        total += size
    yield slice(start, len(sizes))


def _attend_run_on_gpu(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
) -> Tensor:
    """Attention in fp32 for one run, whose queries are the last of its keys."""
    from torch.nn.attention.bias import causal_lower_right

    T, H, _ = query.shape
    S, K, _ = key.shape
    # With fewer key heads than query heads, torch falls back on a kernel that holds all T * S scores.
    key, value = (tensor.repeat_interleave(H // K, dim=1) for tensor in (key, value))
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    mask = _mask(T, S, window, query.device) if window and window < S else causal_lower_right(T, S)
    output = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return output[0].transpose(0, 1)


def _attend_run_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
) -> Tensor:
    """Attention for one run, whose queries are the last of its keys."""
    T, H, D = query.shape
    S, K, _ = key.shape
    dtype = query.dtype
    windowed = window is not None and window < S
    if dtype == torch.bfloat16 and T * S in _PLAIN_PAIRS and not windowed:
        query_KXD = query.reshape(T, K, -1, D).permute(1, 2, 0, 3).reshape(K, -1, D)
        probs_KXS = _Probabilities.apply(query_KXD, key.transpose(0, 1).contiguous(), T, scale or D**-0.5)
        output_KXD: Tensor = probs_KXS @ value.transpose(0, 1).contiguous()
        return output_KXD.view(H, T, D).transpose(0, 1)
    if dtype == torch.float32 and T in _BLOCKED_LENGTHS and S in _BLOCKED_LENGTHS:
        return _attend_in_blocks(query, key, value, scale, window)
    mask = _mask(T, S, window, query.device) if S > T or windowed else None
    query, key, value = (tensor.float().transpose(0, 1)[None] for tensor in (query, key, value))
    output = scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1).to(dtype)


def _attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
) -> Tensor:
    """Attention for a block of queries at a time, so that no keys after the block are scored."""
    T, H, D = query.shape
    S, K, _ = key.shape
    Q = H // K
    query_KTQD = query.reshape(T, K, Q, D).transpose(0, 1).contiguous()
    key_KSD = key.transpose(0, 1).contiguous()
    value_KSD = value.transpose(0, 1).contiguous()
    outputs = []
    end = S - T
    for block_KBQD in query_KTQD.chunk(T // _BLOCK_QUERIES, dim=1):
        B = block_KBQD.shape[1]
        end += B
        mask = _mask(B, end, window, query.device).repeat_interleave(Q, dim=0)
        output = scaled_dot_product_attention(
            block_KBQD.flatten(1, 2)[None],
            key_KSD[None, :, :end],
            value_KSD[None, :, :end],
            mask,
            scale=scale,
        )
        outputs.append(output[0].unflatten(1, (B, Q)).transpose(0, 1))
    return torch.cat(outputs).view(T, H, D)


def _mask(T: int, S: int, window: int | None, device: torch.device) -> Tensor:
    """Which keys each query sees."""
    mask_TS = torch.ones(T, S, dtype=torch.bool, device=device).tril(S - T)
    return mask_TS.triu(S - T - window + 1) if window else mask_TS


class _Probabilities(torch.autograd.Function):
    """The softmax of scores, for X = Q * T rows. Only the scores need fp32: some models' run to thousands."""

    @staticmethod
    def forward(ctx: Any, query_KXD: Tensor, key_KSD: Tensor, T: int, scale: float) -> Tensor:
        K, S, _ = key_KSD.shape
        scores_KQTS = (query_KXD.float().mul_(scale) @ key_KSD.float().mT).view(K, -1, T, S)
        scores_KQTS += scores_KQTS.new_full((T, S), -torch.inf).triu_(S - T + 1)
        probs_KXS = scores_KQTS.softmax(-1).view(K, -1, S).to(query_KXD.dtype)
        ctx.save_for_backward(query_KXD, key_KSD, probs_KXS)
        ctx.scale = scale
        return probs_KXS

    @staticmethod
    def backward(ctx: Any, d_probs_KXS: Tensor) -> tuple[Tensor, Tensor, None, None]:
        query_KXD, key_KSD, probs_KXS = ctx.saved_tensors
        d_scores_KXS = torch._softmax_backward_data(d_probs_KXS, probs_KXS, -1, probs_KXS.dtype)
        return d_scores_KXS @ key_KSD * ctx.scale, d_scores_KXS.mT @ query_KXD * ctx.scale, None, None
