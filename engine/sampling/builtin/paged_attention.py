"""Attention that writes to the paged cache, and reads it in place.

Shapes, beside those of the cache: R running samples, Q query heads to a key head, W readers of a page, and
X = P * K * W meetings of a reader with one key head of a page.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.model.attention import Causal
from engine.model.forward import Attend
from engine.sampling.builtin.cache import CachedHistory, Page, PagedCache, Passage


def prefill(cache: PagedCache, families: Sequence[Sequence[CachedHistory]]) -> Attend:
    """Attention that fills the pages of new histories: a family's prompt, and then each one's own tokens."""
    device = cache.data.device
    pages: list[Page] = []
    queries: list[int] = []
    keys: list[int] = []
    key_index: list[int] = []
    tokens = 0

    def add_run(passage: Passage | None, follows: range) -> range:
        nonlocal tokens
        if not passage or not passage.pages:
            return range(0)
        own = range(tokens, tokens + sum(page.tokens for page in passage.pages))
        tokens = own.stop
        pages.extend(passage.pages)
        queries.append(len(own))
        keys.append(len(follows) + len(own))
        key_index.extend([*follows, *own])
        return own

    for histories in families:
        prompt = add_run(histories[0].prompt, follows=range(0))
        for history in histories:
            add_run(history.own, follows=prompt)
    causal = Causal(
        queries, device, keys, None if keys == queries else torch.tensor(key_index, device=device)
    )
    pages_T = torch.tensor(
        np.concatenate([np.full(page.tokens, page.index) for page in pages]), device=device
    )
    columns_T = torch.tensor(np.concatenate([np.arange(page.tokens) for page in pages]), device=device)

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        cache.write(layer, pages_T, columns_T, key, value)
        return causal(layer, query, key, value, scale, window)

    return attend


def decode(cache: PagedCache, histories: Sequence[CachedHistory]) -> Attend:
    """Attention for the last token of each history, whose place it fills."""
    last_pages = [history.own.pages[-1] for history in histories]
    places = [[page.index for page in last_pages], [page.tokens - 1 for page in last_pages]]
    pages_R, columns_R = torch.tensor(places, device=cache.data.device)
    readers = defaultdict(list)
    for row, history in enumerate(histories):
        for passage in history.passages:
            readers[passage].append(row)
    positions = [page.start + page.tokens - 1 for page in last_pages]
    ends = [_CacheEnd(pages, data, readers, positions) for pages, data in cache.ends()]

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        cache.write(layer, pages_R, columns_R, key, value)
        R, K, D = key.shape
        query_YQD = query.reshape(R * K, -1, D)
        scores = [end.scores(layer, query_YQD, scale or D**-0.5, window) for end in ends]
        # One more sample's worth of rows takes in what the padding yields.
        output_YQD = query.new_zeros((R + 1) * K, *query_YQD.shape[1:], dtype=torch.float32)
        _softmax_across_pages(layer, ends, scores, output_YQD)
        return output_YQD[: R * K].view(R, -1, D).to(query.dtype)

    return attend


class _CacheEnd:
    """The pages at one end of the cache, as one pass reads them.

    Each of the Y = R * K rows of the queries belongs to one sample and one key head.
    """

    def __init__(
        self, pages: Sequence[Page], data: Tensor, readers: Mapping[Passage, list[int]], positions: list[int]
    ) -> None:
        """`positions` has that of each sample's query."""
        rows = len(positions)
        device = data.device
        key_heads = data.shape[3]
        tokens_P = np.array([page.tokens for page in pages])
        longest = int(tokens_P.max())
        self._data = data[..., :longest, :].flatten(2, 3)
        unused_PS = np.arange(longest) >= tokens_P[:, None]
        bias_PS = torch.where(torch.tensor(unused_PS, device=device), -torch.inf, 0.0)
        self._bias = bias_PS.repeat_interleave(key_heads, dim=0)[:, None]

        self._pages = pages
        self._positions = positions
        self._furthest = max(positions)
        self._beyond: dict[int, Tensor] = {}  # by window

        self._readers_PW = torch.tensor(_readers_by_page(pages, readers, padding=rows), device=device)
        heads_K1 = torch.arange(key_heads, device=device)[:, None]
        self.targets_X = (self._readers_PW[:, None] * key_heads + heads_K1).flatten()
        self._sources_X = self.targets_X % (rows * key_heads)  # The padding borrows the first queries.

    def scores(self, layer: int, query_YQD: Tensor, scale: float, window: int | None) -> Tensor:
        keys = self._data[layer, 0]
        queries = query_YQD.index_select(0, self._sources_X).view(len(keys), -1, keys.shape[-1])
        scores = torch.add(self._bias, _product(queries, keys.mT), alpha=scale)
        if window and window <= self._furthest:
            beyond_P1W1S = self._beyond_window(window)
            P, _, W, _, S = beyond_P1W1S.shape
            scores.view(P, len(keys) // P, W, -1, S).masked_fill_(beyond_P1W1S, -torch.inf)
        return scores.view(len(self.targets_X), -1, keys.shape[1])

    def _beyond_window(self, window: int) -> Tensor:
        """Which of each page's tokens are too old for each of its readers."""
        if window not in self._beyond:
            device = self._data.device
            queries_PW = torch.tensor([*self._positions, 0], device=device)[self._readers_PW]
            starts_P = torch.tensor([page.start for page in self._pages], device=device)
            keys_PS = starts_P[:, None] + torch.arange(self._data.shape[-2], device=device)
            beyond_PWS = queries_PW[..., None] - keys_PS[:, None] >= window
            self._beyond[window] = beyond_PWS[:, None, :, None]
        return self._beyond[window]

    def weigh_values(self, layer: int, weights_XQS: Tensor) -> Tensor:
        values = self._data[layer, 1]
        weighed = _product(weights_XQS.view(len(values), -1, values.shape[1]), values)
        return weighed.view(*weights_XQS.shape[:2], -1)


def _softmax_across_pages(
    layer: int, ends: Sequence[_CacheEnd], scores: Sequence[Tensor], output_YQD: Tensor
) -> None:
    """Fills `output_YQD`, which starts at 0, with each query's mean of the values, weighted by its scores."""
    totals_YQ = output_YQD.new_zeros(output_YQD.shape[:2])
    peaks_YQ = torch.full_like(totals_YQ, -torch.inf)
    for end, scores_XQS in zip(ends, scores, strict=True):
        peaks_XQ = scores_XQS.amax(-1)
        peaks_YQ.scatter_reduce_(0, end.targets_X[:, None].expand_as(peaks_XQ), peaks_XQ, "amax")
    for end, scores_XQS in zip(ends, scores, strict=True):
        weights_XQS = scores_XQS.sub_(peaks_YQ.index_select(0, end.targets_X)[..., None]).exp_()
        totals_YQ.index_add_(0, end.targets_X, weights_XQS.sum(-1))
        output_YQD.index_add_(0, end.targets_X, end.weigh_values(layer, weights_XQS))
    output_YQD /= totals_YQ[..., None]


def _readers_by_page(pages: Sequence[Page], readers: Mapping[Passage, list[int]], padding: int) -> np.ndarray:
    """The rows that read each page, padded to the most that any has."""
    numbers: dict[Passage, int] = {}
    numbers_P = np.array([numbers.setdefault(page.passage, len(numbers)) for page in pages])
    most = max(passage.readers for passage in numbers)
    table = np.array([readers[passage] + [padding] * (most - passage.readers) for passage in numbers])
    return table.take(numbers_P, axis=0)


def _product(left: Tensor, cached: Tensor) -> Tensor:
    """A batched product in fp32, which scores need: some models' run to thousands."""
    if cached.is_cuda and cached.dtype == torch.bfloat16:
        return torch.bmm(left.to(cached.dtype), cached, out_dtype=torch.float32)
    return torch.bmm(left.float(), cached.float())
