"""The running samples on the packed path: those of many requests, in one row and one paged cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.messages import Request, SamplerBudget
from engine.model.attention import Causal
from engine.model.forward import Attend, hidden_states
from engine.model.structure import Model, shape_of
from engine.node.sampler_memory import MOST_READERS
from engine.sampling.builtin import paged_attention
from engine.sampling.builtin.cache import CachedHistory, PagedCache, pages_to_start
from engine.sampling.builtin.samples import OpenSample, Siblings

_SPARE_PAGES = 2  # that each running sample must be left, so that one which joins is not soon set aside


class PackedBatch:
    """A `RunningBatch` that samples join while the cache has room for what they hold now."""

    @torch.inference_mode()
    def __init__(self, model: Model, budget: SamplerBudget) -> None:
        self._model = model
        self._max_running = budget.max_running
        self._running: dict[OpenSample, CachedHistory] = {}
        self._cache = PagedCache(shape_of(model), model.dtype, model.device, budget.cache_tokens)

    @property
    def samples(self) -> list[OpenSample]:
        return list(self._running)

    def most_siblings(self, request: Request) -> int:
        return min(MOST_READERS, self._max_running)

    def join(self, siblings: Siblings) -> bool:
        first = siblings[0]
        prompt_tokens = len(first.request.prompt)
        pages = pages_to_start(prompt_tokens, len(first.tokens), len(siblings))
        together = len(self._running) + len(siblings)
        if self._running:
            if together > self._max_running or pages + _SPARE_PAGES * together > self._cache.free_pages:
                return False
        elif pages > self._cache.capacity:  # Only a request past the limits that were planned for gets here.
            self._cache.enlarge(2 * pages)
        histories = self._cache.start(prompt_tokens, len(first.tokens), len(siblings))
        self._running.update(zip(siblings, histories, strict=True))
        return True

    def prefill(self, joined: Sequence[Siblings]) -> Tensor:
        tokens: list[int] = []
        positions: list[int] = []
        last_tokens = []
        for siblings in joined:
            prompt = siblings[0].request.prompt
            tokens += prompt
            positions += range(len(prompt))
            for sample in siblings:
                tokens += sample.tokens
                positions += range(len(prompt), sample.length)
                last_tokens.append(len(tokens) - 1)
        histories = [[self._running[sample] for sample in siblings] for siblings in joined]
        hidden_TE = self._run(tokens, positions, paged_attention.prefill(self._cache, histories))
        return self._head(hidden_TE[last_tokens])

    def make_room(self) -> list[Siblings]:
        stopped: list[Siblings] = []
        while self._pages_needed() > self._cache.free_pages:
            youngest = self._youngest()
            self.stop(youngest)
            # No prefill may be longer than one sample at its limit.
            size = youngest[0].request.max_tokens // len(youngest[0].tokens)
            stopped += [youngest[start : start + size] for start in range(0, len(youngest), size)]
        return stopped

    def decode(self) -> Tensor:
        histories = list(self._running.values())
        for history in histories:
            self._cache.extend(history)
        tokens = [sample.tokens[-1] for sample in self._running]
        positions = [sample.length - 1 for sample in self._running]
        return self._head(self._run(tokens, positions, paged_attention.decode(self._cache, histories)))

    def stop(self, samples: Sequence[OpenSample]) -> None:
        for sample in samples:
            self._cache.release(self._running.pop(sample))

    def logits(self, tokens: list[int]) -> Tensor:
        return self._head(
            self._run(tokens, list(range(len(tokens))), Causal([len(tokens)], self._model.device))
        )

    def _pages_needed(self) -> int:
        """For one more token of every sample."""
        return sum(history.own.is_full for history in self._running.values())

    def _youngest(self) -> Siblings:
        """The youngest sample and, unless no others would be left, those that share its prompt."""
        youngest = max(self._running, key=lambda sample: sample.seniority)
        prompt = self._running[youngest].prompt
        siblings = [
            sample for sample, history in self._running.items() if prompt and history.prompt is prompt
        ]
        return siblings if 0 < len(siblings) < len(self._running) else [youngest]

    def _run(self, tokens: list[int], positions: list[int], attend: Attend) -> Tensor:
        tokens_T, positions_T = torch.tensor([tokens, positions], device=self._model.device)
        return hidden_states(self._model, tokens_T, positions_T, attend)

    def _head(self, hidden_RE: Tensor) -> Tensor:
        logits_RV: Tensor = self._model.get_output_embeddings()(hidden_RE)
        return logits_RV
