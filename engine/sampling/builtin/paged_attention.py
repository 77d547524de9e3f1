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
from engine.model.loading import Attend
from engine.sampling.builtin.cache import CachedHistory, Page, PagedCache, Passage


def prefill(cache: PagedCache, prompts: Sequence[Passage]) -> Attend:
    """Attention over new prompts that lie end to end. It fills their pages."""
    device = cache.data.device
    causal = Causal([sum(page.tokens for page in prompt.pages) for prompt in prompts], device)
    pages = [page for prompt in prompts for page in prompt.pages]
    pages_T = torch.tensor(
        np.concatenate([np.full(page.tokens, page.index) for page in pages]), device=device
    )
    columns_T = torch.tensor(np.concatenate([np.arange(page.tokens) for page in pages]), device=device)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        cache.write(layer, pages_T, columns_T, key, value)
        return causal(layer, query, key, value, scale)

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
    ends = [_CacheEnd(pages, data, readers, rows=len(histories)) for pages, data in cache.ends()]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        cache.write(layer, pages_R, columns_R, key, value)
        R, K, D = key.shape
        query_YQD = query.reshape(R * K, -1, D)
        scores = [end.scores(layer, query_YQD, scale or D**-0.5) for end in ends]

        # A softmax across pages. One more sample's worth of rows takes in what the padding yields.
        output_YQD = query.new_zeros((R + 1) * K, *query_YQD.shape[1:], dtype=torch.float32)
        totals_YQ = output_YQD.new_zeros(output_YQD.shape[:2])
        peaks_YQ = torch.full_like(totals_YQ, -torch.inf)
        for end, scores_XQS in zip(ends, scores, strict=True):
            peaks_XQ = scores_XQS.amax(-1)
            peaks_YQ.scatter_reduce_(0, end.targets_X[:, None].expand_as(peaks_XQ), peaks_XQ, "amax")
        for end, scores_XQS in zip(ends, scores, strict=True):
            weights_XQS = scores_XQS.sub_(peaks_YQ.index_select(0, end.targets_X)[..., None]).exp_()
            totals_YQ.index_add_(0, end.targets_X, weights_XQS.sum(-1))
            output_YQD.index_add_(0, end.targets_X, end.weigh_values(layer, weights_XQS))
        return output_YQD.div_(totals_YQ[..., None])[: R * K].view(R, -1, D).to(query.dtype)

    return attend


class _CacheEnd:
    """The pages at one end of the cache, as one pass reads them.

    Each of the Y = R * K rows of the queries belongs to one sample and one key head.
    """

    def __init__(
        self, pages: Sequence[Page], data: Tensor, readers: Mapping[Passage, list[int]], rows: int
    ) -> None:
        device = data.device
        key_heads = data.shape[3]
        tokens_P = np.array([page.tokens for page in pages])
        longest = int(tokens_P.max())
        self._data = data[..., :longest, :].flatten(2, 3)
        unused_PS = np.arange(longest) >= tokens_P[:, None]
        bias_PS = torch.where(torch.tensor(unused_PS, device=device), -torch.inf, 0.0)
        self._bias = bias_PS.repeat_interleave(key_heads, dim=0)[:, None]

        readers_PW = torch.tensor(_readers_by_page(pages, readers, padding=rows), device=device)
        heads_K1 = torch.arange(key_heads, device=device)[:, None]
        self.targets_X = (readers_PW[:, None] * key_heads + heads_K1).flatten()
        self._sources_X = self.targets_X % (rows * key_heads)  # The padding borrows the first queries.

    def scores(self, layer: int, query_YQD: Tensor, scale: float) -> Tensor:
        keys = self._data[layer, 0]
        queries = query_YQD.index_select(0, self._sources_X).view(len(keys), -1, keys.shape[-1])
        scores = torch.add(self._bias, _product(queries, keys.mT), alpha=scale)
        return scores.view(len(self.targets_X), -1, keys.shape[1])

    def weigh_values(self, layer: int, weights_XQS: Tensor) -> Tensor:
        values = self._data[layer, 1]
        weighed = _product(weights_XQS.view(len(values), -1, values.shape[1]), values)
        return weighed.view(*weights_XQS.shape[:2], -1)


def _readers_by_page(pages: Sequence[Page], readers: Mapping[Passage, list[int]], padding: int) -> np.ndarray:
    """The rows that read each page, padded to the most that any has."""
    numbers: dict[Passage, int] = {}
    numbers_P = np.array([numbers.setdefault(page.passage, len(numbers)) for page in pages])
    most = max(passage.readers for passage in numbers)
    table = np.array([readers[passage] + [padding] * (most - passage.readers) for passage in numbers])
    return table[numbers_P]


def _product(left: Tensor, cached: Tensor) -> Tensor:
    """A batched product in fp32, which scores need: some models' run to thousands."""
    if cached.is_cuda and cached.dtype == torch.bfloat16:
        return torch.bmm(left.to(cached.dtype), cached, out_dtype=torch.float32)
    return torch.bmm(left.float(), cached.float())
