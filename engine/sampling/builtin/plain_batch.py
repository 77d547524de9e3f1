"""The running samples on the plain path: those of one request, in the model's own cache."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from engine.messages import Request, SamplerBudget
from engine.model.forward import plain_logits
from engine.model.structure import Model
from engine.node.sampler_memory import MOST_READERS
from engine.sampling.builtin.samples import OpenSample, Siblings


class PlainBatch:
    """A `RunningBatch` of siblings. All are equally long, so there is no padding for a model to mistake."""

    def __init__(self, model: Model, budget: SamplerBudget) -> None:
        self.samples: list[OpenSample] = []
        self._model = model
        self._budget = budget
        self._cache: dict[str, Any] = {}  # by the name that the model has for it

    def most_siblings(self, request: Request) -> int:
        return min(MOST_READERS, self._budget.max_running, self._most_of(len(request.prompt)))

    def join(self, siblings: Siblings) -> bool:
        if self.samples:
            return False
        self.samples = siblings
        return True

    def prefill(self, joined: Sequence[Siblings]) -> Tensor:
        logits_1V = self._run([self.samples[0].sequence])
        self._select([0] * len(self.samples))
        return logits_1V.repeat(len(self.samples), 1)

    def make_room(self) -> list[Siblings]:
        youngest = self.samples[self._most_of(self.samples[0].length) :]
        self.stop(youngest)
        return [[sample] for sample in youngest]

    def decode(self) -> Tensor:
        if not self._cache:  # The model keeps none that transformers can reorder.
            return self._run([sample.sequence for sample in self.samples])
        return self._run([sample.tokens[-1:] for sample in self.samples])

    def stop(self, samples: Sequence[OpenSample]) -> None:
        kept = [index for index, sample in enumerate(self.samples) if sample not in samples]
        if not kept:
            self._cache = {}
        elif samples:
            self._select(kept)
        self.samples = [self.samples[index] for index in kept]

    def logits(self, tokens: list[int]) -> Tensor:
        return plain_logits(self._model, torch.tensor(tokens, device=self._model.device), last=len(tokens))

    def _most_of(self, length: int) -> int:
        """How many samples of this length the cache may hold."""
        return max(1, self._budget.cache_tokens // length)

    def _run(self, tokens: list[list[int]]) -> Tensor:
        tokens_RT = torch.tensor(tokens, device=self._model.device)
        output = self._model(input_ids=tokens_RT, use_cache=True, logits_to_keep=1, **self._cache)
        self._cache = {name: part for name, part in output.items() if isinstance(part, transformers.Cache)}
        logits_RV: Tensor = output.logits[:, -1]
        return logits_RV

    def _select(self, indices: list[int]) -> None:
        """Makes the cache hold these of its rows, in this order."""
        for cache in self._cache.values():
            cache.reorder_cache(torch.tensor(indices, device=self._model.device))
