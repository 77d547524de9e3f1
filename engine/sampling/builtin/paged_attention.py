"""Attention that writes to the paged cache, and reads it in place.

A decode pass attends to each page by itself, and then mixes the pages' outputs as one softmax would have.

Shapes, beside those of the cache: R running samples, N pages of a sample, W readers of a page, Q query heads
to a key head, and X = P * K * W * Q meetings of a query head with a page.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from engine.model.attention import Causal
from engine.model.forward import Attend
from engine.sampling.builtin.cache import CachedHistory, Page, PagedCache, Passage

# The score of a key that a query must not see. It is finite, since a window may hide a whole page.
_HIDDEN = -1e30
_FEW_PAGES = 8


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
    places = _places_of(cache, pages)

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        cache.write(layer, places, key, value)
        return causal(layer, query, key, value, scale, window)

    return attend


def decode(cache: PagedCache, histories: Sequence[CachedHistory]) -> Attend:
    """Attention for the last token of each history, whose place it fills."""
    pages = [page for passage in histories[0].passages for page in passage.pages]
    if len(histories) == 1 and len(pages) <= _FEW_PAGES:
        return _decode_alone(cache, pages)
    with_heads = functools.cache(functools.partial(_Decoding, cache, histories))

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        return with_heads(query.shape[1]).attend(layer, query, key, value, scale, window)

    return attend


def _decode_alone(cache: PagedCache, pages: Sequence[Page]) -> Attend:
    """As `decode`, for one short history. Copying its keys takes fewer calls than reading them in place."""
    places_T2K = _places_of(cache, pages)
    last_places = places_T2K[-1:]
    places_2KT = places_T2K.permute(1, 2, 0).contiguous()

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        cache.write(layer, last_places, key, value)
        seen_2KT = places_2KT[..., -window:] if window else places_2KT
        keys_1KTD, values_1KTD = cache.read(layer, seen_2KT).split(1)
        _, K, D = key.shape
        output = scaled_dot_product_attention(query.reshape(1, K, -1, D), keys_1KTD, values_1KTD, scale=scale)
        return output.reshape(query.shape)

    return attend


def _places_of(cache: PagedCache, pages: Sequence[Page]) -> Tensor:
    """The places of all of these pages' tokens, in order."""
    return cache.places(
        pages_T=np.concatenate([np.full(page.tokens, page.index) for page in pages]),
        columns_T=np.concatenate([np.arange(page.tokens) for page in pages]),
    )


class _Decoding:
    """The indices and buffers of a decode pass, for all of the layers that have so many query heads."""

    def __init__(self, cache: PagedCache, histories: Sequence[CachedHistory], heads: int) -> None:
        device = cache.data.device
        last_pages = [history.own.pages[-1] for history in histories]
        self._cache = cache
        self._places = cache.places(
            pages_T=np.array([page.index for page in last_pages]),
            columns_T=np.array([page.tokens - 1 for page in last_pages]),
        )
        readers = defaultdict(list)
        for row, history in enumerate(histories):
            for passage in history.passages:
                readers[passage].append(row)
        positions = [page.start + page.tokens - 1 for page in last_pages]
        self._ends = [_CacheEnd(pages, data, readers, positions, heads) for pages, data in cache.ends()]

        # One more meeting, which has no weight, pads the samples that have fewer pages than the most.
        padding = sum(end.meetings for end in self._ends)
        self._outputs_XD = torch.empty(padding + 1, cache.data.shape[-1], device=device)
        self._best_scores_X = torch.full([padding + 1], -torch.inf, device=device)
        self._best_shares_X = torch.ones(padding + 1, device=device)
        most_pages = max(sum(len(passage.pages) for passage in history.passages) for history in histories)
        meetings_RNH = torch.full([len(histories), most_pages, heads], padding, device=device)
        first = 0
        for end in self._ends:
            own = slice(first, first + end.meetings)
            end.write_into(self._outputs_XD[own], self._best_scores_X[own], self._best_shares_X[own])
            end.list_meetings(meetings_RNH, first)
            first = own.stop
        self._meetings = meetings_RNH.mT.flatten(0, 1).contiguous()  # a row for each query head

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        self._cache.write(layer, self._places, key, value)
        R, H, D = query.shape
        queries = query.reshape(R * H, D)
        for end in self._ends:
            end.attend(layer, queries, scale or D**-0.5, window)
        # Any key's score, less the log of its share of its page, is the log of that page's total.
        log_totals_X = self._best_scores_X - self._best_shares_X.log()
        page_shares = log_totals_X.take(self._meetings).softmax(-1)
        output = embedding_bag(
            self._meetings, self._outputs_XD, mode="sum", per_sample_weights=page_shares, padding_idx=-1
        )
        return output.view(R, H, D).to(query.dtype)


class _CacheEnd:
    """The pages at one end of the cache, as one pass reads them: a matrix for each key head of each."""

    def __init__(
        self,
        pages: Sequence[Page],
        data: Tensor,
        readers: Mapping[Passage, list[int]],
        positions: list[int],
        heads: int,
    ) -> None:
        """`positions` has that of each sample's query."""
        device = data.device
        key_heads = data.shape[3]
        tokens_P = np.array([page.tokens for page in pages])
        longest = int(tokens_P.max())
        keys, values = data[..., :longest, :].flatten(2, 3).unbind(1)
        self._keys = keys.mT.unbind()  # by layer
        self._values = values.unbind()
        unused_PS = torch.tensor(np.arange(longest) >= tokens_P[:, None], device=device)
        self._bias = (unused_PS * _HIDDEN).repeat_interleave(key_heads, dim=0)[:, None]

        self._pages = pages
        self._positions = positions
        self._furthest = max(positions)
        self._beyond: dict[int, Tensor] = {}  # by window

        self._readers_PW = _readers_by_page(pages, readers)
        self._heads_K1Q = torch.arange(heads, device=device).view(key_heads, 1, -1)
        rows_P1W1 = torch.tensor(self._readers_PW.clip(min=0), device=device)[:, None, :, None]
        self._queries_X = (rows_P1W1 * heads + self._heads_K1Q).flatten()  # Padding borrows the first row's.
        self.meetings = len(self._queries_X)

    def write_into(self, outputs_XD: Tensor, best_scores_X: Tensor, best_shares_X: Tensor) -> None:
        """Says where `attend` is to put each meeting's output, and its best key's score and share."""
        matrices = len(self._bias)
        self._outputs = outputs_XD.unflatten(0, (matrices, -1))
        self._best_scores = best_scores_X.view(matrices, -1)
        self._best_shares = best_shares_X.view(matrices, -1)

    def list_meetings(self, meetings_RNH: Tensor, first: int) -> None:
        """Enters each meeting's number, counted from `first`, under its sample, page and head."""
        device = meetings_RNH.device
        P, W = self._readers_PW.shape
        K, _, Q = self._heads_K1Q.shape
        pages, seats = np.nonzero(self._readers_PW >= 0)
        ordinals_P = np.array([page.ordinal for page in self._pages])
        indices = np.stack([pages, seats, self._readers_PW[pages, seats], ordinals_P[pages]])
        page, seat, row, ordinal = torch.tensor(indices, device=device)
        numbers_PKWQ = torch.arange(first, first + self.meetings, device=device).view(P, K, W, Q)
        meetings_RNH[row, ordinal] = numbers_PKWQ[page, :, seat].flatten(1)

    def attend(self, layer: int, queries: Tensor, scale: float, window: int | None) -> None:
        """Attends to each page as if there were no others."""
        own_queries = queries.index_select(0, self._queries_X).view(self._outputs.shape)
        scores = _product(own_queries, self._keys[layer])
        del own_queries
        torch.add(self._bias, scores, alpha=scale, out=scores)
        if window and window <= self._furthest:
            beyond_P1W1S = self._beyond_window(window)
            P, _, W, _, S = beyond_P1W1S.shape
            scores.view(P, len(scores) // P, W, -1, S).masked_fill_(beyond_P1W1S, _HIDDEN)
        torch.amax(scores, dim=-1, out=self._best_scores)
        shares = scores.softmax(-1)
        del scores
        torch.amax(shares, dim=-1, out=self._best_shares)
        _product(shares, self._values[layer], out=self._outputs)

    def _beyond_window(self, window: int) -> Tensor:
        """Which of each page's tokens are too old for each of its readers."""
        if window not in self._beyond:
            device = self._bias.device
            queries_PW = torch.tensor(np.array(self._positions)[self._readers_PW], device=device)
            starts_P = torch.tensor([page.start for page in self._pages], device=device)
            keys_PS = starts_P[:, None] + torch.arange(self._bias.shape[-1], device=device)
            beyond_PWS = queries_PW[..., None] - keys_PS[:, None] >= window
            self._beyond[window] = beyond_PWS[:, None, :, None]
        return self._beyond[window]


def _readers_by_page(pages: Sequence[Page], readers: Mapping[Passage, list[int]]) -> np.ndarray:
    """The rows that read each page, padded with -1 to the most that any has."""
    numbers: dict[Passage, int] = {}
    numbers_P = np.array([numbers.setdefault(page.passage, len(numbers)) for page in pages])
    most = max(passage.readers for passage in numbers)
    table = np.array([readers[passage] + [-1] * (most - passage.readers) for passage in numbers])
    return table.take(numbers_P, axis=0)


def _product(left: Tensor, cached: Tensor, out: Tensor | None = None) -> Tensor:
    """A batched product in fp32, which scores need: some models' run to thousands."""
    if cached.is_cuda and cached.dtype == torch.bfloat16:
        return torch.bmm(left.to(cached.dtype), cached, out_dtype=torch.float32, out=out)
    return torch.bmm(left.float(), cached.float(), out=out)
