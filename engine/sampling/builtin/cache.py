"""Keys and values of running samples, in pages. A prompt's are stored once for all of its samples.

Shapes, beside those of `engine.model.forward`: P pages of S tokens.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from engine.model.shape import Shape
from engine.node.sampler_memory import PAGE_TOKENS


@dataclass(eq=False)
class Page:
    """A place in the cache for up to `PAGE_TOKENS` consecutive tokens of a passage."""

    index: int
    passage: Passage
    start: int  # the position of its first token
    tokens: int = 0

    @property
    def ordinal(self) -> int:
        """How many pages its readers have before it."""
        return math.ceil(self.start / PAGE_TOKENS)


@dataclass(eq=False)
class Passage:
    """Cached tokens that lie in order, and that so many samples read."""

    shared: bool
    readers: int = 1
    start: int = 0  # the position of its first token
    pages: list[Page] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        """Whether one more token needs a new page."""
        return not self.pages or self.pages[-1].tokens == PAGE_TOKENS


@dataclass(eq=False)
class CachedHistory:
    """All that a sample attends to: a `prompt` that it shares, if it does, and then its `own` tokens."""

    own: Passage
    prompt: Passage | None = None

    @property
    def passages(self) -> list[Passage]:
        return [self.prompt, self.own] if self.prompt else [self.own]


def pages_to_start(prompt_tokens: int, own_tokens: int, samples: int) -> int:
    """What `PagedCache.start` takes."""
    if samples == 1:
        return math.ceil((prompt_tokens + own_tokens) / PAGE_TOKENS)
    return math.ceil(prompt_tokens / PAGE_TOKENS) + samples * math.ceil(own_tokens / PAGE_TOKENS)


class PagedCache:
    """One tensor of pages. Those of single samples fill it from the front, and shared ones from the back.

    Neither end has gaps, so attention reads each in place, with one product.
    """

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, tokens: int) -> None:
        sizes = (shape.layers, 2, tokens // PAGE_TOKENS, shape.key_heads, PAGE_TOKENS, shape.head_size)
        self.data = torch.empty(sizes, dtype=dtype, device=device)
        self._own: list[Page] = []
        self._shared: list[Page] = []  # the last page first

    @property
    def capacity(self) -> int:
        """In pages."""
        return self.data.shape[2]

    @property
    def free_pages(self) -> int:
        return self.capacity - len(self._own) - len(self._shared)

    def enlarge(self, pages: int) -> None:
        """Gives an empty cache so many pages."""
        layers, halves, _, *page = self.data.shape
        self.data = self.data.new_empty(0)  # Both might not fit.
        self.data = self.data.new_empty(layers, halves, pages, *page)

    def start(self, prompt_tokens: int, own_tokens: int, samples: int) -> list[CachedHistory]:
        """Takes pages for a prompt and for what each of its samples has written. Returns their histories."""
        if samples == 1:
            return [CachedHistory(self._fill(Passage(shared=False), prompt_tokens + own_tokens))]
        prompt = self._fill(Passage(shared=True, readers=samples), prompt_tokens)
        owns = [self._fill(Passage(shared=False, start=prompt_tokens), own_tokens) for _ in range(samples)]
        return [CachedHistory(own, prompt) for own in owns]

    def extend(self, history: CachedHistory) -> None:
        """Takes the place for one more token."""
        if history.own.is_full:
            self._add_page(history.own)
        history.own.pages[-1].tokens += 1

    def release(self, history: CachedHistory) -> None:
        """Frees the pages that no other sample reads."""
        for passage in history.passages:
            passage.readers -= 1
            if not passage.readers:
                for page in reversed(passage.pages):
                    self._free(page)

    def ends(self) -> Iterator[tuple[Sequence[Page], Tensor]]:
        """The pages at each end that is in use, in the order of their data, and that data."""
        if self._own:
            yield self._own, self.data[:, :, : len(self._own)]
        if self._shared:
            yield self._shared[::-1], self.data[:, :, -len(self._shared) :]

    def places(self, pages_T: np.ndarray, columns_T: np.ndarray) -> Tensor:
        """Where these tokens lie in any layer: by token, key or value, and head."""
        halves, _, key_heads, _ = sizes = self.data.shape[1:-1]
        half, head = np.indices([halves, key_heads])
        places = np.ravel_multi_index((half, pages_T[:, None, None], head, columns_T[:, None, None]), sizes)
        return torch.tensor(places, device=self.data.device)

    def write(self, layer: int, places_T2K: Tensor, key_TKD: Tensor, value_TKD: Tensor) -> None:
        D = key_TKD.shape[-1]
        heads = torch.cat([key_TKD, value_TKD], dim=1).reshape(-1, D)
        self.data[layer].view(-1, D).index_copy_(0, places_T2K.flatten(), heads)

    def read(self, layer: int, places: Tensor) -> Tensor:
        """A copy of what lies at each of the places."""
        return torch.embedding(self.data[layer].flatten(0, -2), places)

    def _fill(self, passage: Passage, tokens: int) -> Passage:
        for start in range(0, tokens, PAGE_TOKENS):
            self._add_page(passage).tokens = min(PAGE_TOKENS, tokens - start)
        return passage

    def _add_page(self, passage: Passage) -> Page:
        assert self.free_pages > 0
        start = passage.start + len(passage.pages) * PAGE_TOKENS
        if passage.shared:
            page = Page(self.capacity - 1 - len(self._shared), passage, start)
            self._shared.append(page)
        else:
            page = Page(len(self._own), passage, start)
            self._own.append(page)
        self.data[:, :, page.index] = 0  # Attention gives an unused place no weight, but 0 times NaN is NaN.
        passage.pages.append(page)
        return page

    def _free(self, page: Page) -> None:
        """Frees a page. The innermost one of its end moves into the gap."""
        shared = page.passage.shared
        pages = self._shared if shared else self._own
        moved = pages.pop()
        if moved is not page:
            self.data[:, :, page.index, :, : moved.tokens] = self.data[:, :, moved.index, :, : moved.tokens]
            moved.index = page.index
            pages[self.capacity - 1 - page.index if shared else page.index] = moved
