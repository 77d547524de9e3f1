"""A running batch that requests join and leave between tokens."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from random import Random

import torch
from torch import Tensor

from engine.messages import Completion, Request, SamplerBudget, Weights
from engine.model.attention import Causal
from engine.model.loading import Attend, Model, hidden_states
from engine.model.shape import Shape
from engine.model.tokenizer import Tokenizer
from engine.node.sampler_memory import MOST_READERS
from engine.sampling.builtin import paged_attention
from engine.sampling.builtin.cache import CachedHistory, PagedCache, pages_for
from engine.sampling.builtin.drawing import draw, narrow
from engine.sampling.builtin.weights import load_weights, prepack


@dataclass(eq=False)
class _OpenRequest:
    ticket: int
    request: Request
    unfinished: int  # samples that have yet to end
    completions: list[Completion] = field(default_factory=list)


@dataclass(eq=False)
class _Row:
    """A sample that has yet to end. `tokens` is its completion's own list."""

    job: _OpenRequest
    index: int
    completion: Completion
    tokens: list[int]
    rng: Random

    @property
    def seniority(self) -> tuple[int, int, int]:
        """The least goes first, and is the last to be set aside."""
        return self.job.request.step, self.job.ticket, self.index

    @property
    def length(self) -> int:
        return len(self.job.request.prompt) + len(self.tokens)


# Samples that start from one prefill: new ones of one request, or one that was set aside.
_Siblings = list[_Row]


class Decoder:
    """Samples for many requests at once, a token at a time.

    Samples start while the cache has room for what they hold now. When it runs out, the youngest are set
    aside, and later go on from a prefill of all that they have written.

    Running requests keep their keys and values when the weights change. Requests share none, so a new one
    never reads what older weights made.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer, budget: SamplerBudget) -> None:
        prepack(model)
        self._model = model
        self._tokenizer = tokenizer
        self._budget = budget
        self._version = 0
        self._jobs: dict[int, _OpenRequest] = {}  # by ticket
        self._waiting: list[tuple[tuple[int, int, int], _Siblings]] = []  # a heap
        self._running: dict[_Row, CachedHistory] = {}
        shape = Shape.of(model.config.to_dict())
        with torch.inference_mode():
            self._cache = PagedCache(shape, model.dtype, model.device, budget.cache_tokens)

    @property
    def idle(self) -> bool:
        return not self._jobs

    def submit(self, ticket: int, request: Request) -> None:
        job = self._jobs[ticket] = _OpenRequest(ticket, request, unfinished=request.n)
        rows = []
        for index in range(request.n):
            tokens: list[int] = []
            completion = Completion(tokens, logprobs=[], versions=[], truncated=False)
            job.completions.append(completion)
            rows.append(_Row(job, index, completion, tokens, Random(f"{request.seed}/{index}")))
        together = min(MOST_READERS, self._budget.max_running)
        for start in range(0, request.n, together):
            self._queue(rows[start : start + together])

    @torch.inference_mode()
    def cancel(self, ticket: int) -> bool:
        """Drops a request, which then gets no reply. False: it has had its reply already."""
        job = self._jobs.pop(ticket, None)
        self._stop([row for row in self._running if row.job is job])
        return job is not None

    def load(self, weights: Weights) -> float:
        """Changes the weights, and returns the mismatch on the version's check text."""
        load_weights(self._model, weights)
        self._version = weights.version
        return weights.check.mismatch(self._score(weights.check.tokens)) if weights.check else 0.0

    @torch.inference_mode()
    def advance(self) -> list[tuple[int, list[Completion]]]:
        """Runs the model once, on waiting samples if any fit and else on the running ones.

        Returns the requests that have finished, with their tickets.
        """
        admitted = self._admit()
        rows, hidden_RE = self._prefill(admitted) if admitted else self._decode()
        logits_RV = self._model.get_output_embeddings()(hidden_RE)
        requests = [row.job.request for row in rows]
        narrow(logits_RV, requests)
        temperatures = [request.temperature or 1 for request in requests]
        tokens, logprobs = draw(logits_RV, temperatures, [row.rng.random() for row in rows])
        for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
            row.tokens.append(token)
            row.completion.logprobs.append(logprob)
            row.completion.versions.append(self._version)
        return self._finish([row for row in rows if self._ended(row)])

    def _finish(self, rows: list[_Row]) -> list[tuple[int, list[Completion]]]:
        self._stop(rows)
        replies = []
        for row in rows:
            job = row.job
            job.unfinished -= 1
            if not job.unfinished:
                del self._jobs[job.ticket]
                replies.append((job.ticket, job.completions))
        return replies

    def _stop(self, rows: Iterable[_Row]) -> None:
        for row in rows:
            self._cache.release(self._running.pop(row))

    def _queue(self, siblings: _Siblings) -> None:
        heapq.heappush(self._waiting, (siblings[0].seniority, siblings))

    @torch.inference_mode()
    def _score(self, tokens: list[int]) -> list[float]:
        """The logprob of each token but the first."""
        inputs = tokens[:-1]
        hidden_TE = self._run(inputs, list(range(len(inputs))), Causal([len(inputs)], self._model.device))
        logprobs_TV = self._model.get_output_embeddings()(hidden_TE).float().log_softmax(-1)
        logprobs: list[float] = logprobs_TV[range(len(inputs)), tokens[1:]].tolist()
        return logprobs

    def _admit(self) -> list[_Siblings]:
        """Starts the oldest waiting samples, while they fit."""
        admitted = []
        room = self._budget.prefill_tokens
        while self._waiting and room > 0:
            _, siblings = self._waiting[0]
            first = siblings[0]
            if self._jobs.get(first.job.ticket) is not first.job:  # It was cancelled.
                heapq.heappop(self._waiting)
                continue
            if not self._running:
                self._cache.enlarge(_most_pages(first.job.request))
            elif not self._fit(siblings):
                break
            heapq.heappop(self._waiting)
            self._running.update(zip(siblings, self._cache.start(first.length, len(siblings)), strict=True))
            admitted.append(siblings)
            room -= first.length
        return admitted

    def _fit(self, siblings: _Siblings) -> bool:
        """Whether these can join with a page to spare for every sample, so that none is soon set aside."""
        first = siblings[0]
        rows = len(self._running) + len(siblings)
        return (
            rows <= self._budget.max_running
            and pages_for(first.length) + rows <= self._cache.free_pages
            and _most_pages(first.job.request) <= self._cache.capacity
        )

    def _prefill(self, admitted: list[_Siblings]) -> tuple[list[_Row], Tensor]:
        firsts = [siblings[0] for siblings in admitted]
        tokens = [token for row in firsts for token in (*row.job.request.prompt, *row.tokens)]
        positions = [position for row in firsts for position in range(row.length)]
        prompts = [self._running[row].passages[0] for row in firsts]
        hidden_TE = self._run(tokens, positions, paged_attention.prefill(self._cache, prompts))
        ends = accumulate(row.length for row in firsts)
        last_tokens = [end - 1 for end, siblings in zip(ends, admitted, strict=True) for _ in siblings]
        return [row for siblings in admitted for row in siblings], hidden_TE[last_tokens]

    def _decode(self) -> tuple[list[_Row], Tensor]:
        self._make_room()
        rows = list(self._running)
        histories = list(self._running.values())
        for history in histories:
            self._cache.extend(history)
        tokens = [row.tokens[-1] for row in rows]
        positions = [row.length - 1 for row in rows]
        return rows, self._run(tokens, positions, paged_attention.decode(self._cache, histories))

    def _make_room(self) -> None:
        """Sets the youngest samples aside until each of the others has a place for one more token."""
        needed = sum(history.own.is_full for history in self._running.values())
        while needed > self._cache.free_pages:
            youngest = max(self._running, key=lambda row: row.seniority)
            needed -= self._running[youngest].own.is_full
            self._stop([youngest])
            self._queue([youngest])

    def _run(self, tokens: list[int], positions: list[int], attend: Attend) -> Tensor:
        tokens_T, positions_T = torch.tensor([tokens, positions], device=self._model.device)
        return hidden_states(self._model, tokens_T, positions_T, attend)

    def _ended(self, row: _Row) -> bool:
        """Whether a sample is over. One that only the limit has ended is marked as truncated."""
        tokens = row.completion.tokens
        request = row.job.request
        if tokens[-1] in self._tokenizer.end_ids:
            return True
        if request.stop:
            # A token holds at least a byte, so a stop string that has just ended lies within this many.
            reach = 1 + max(len(stop.encode()) for stop in request.stop)
            tail = self._tokenizer.decode(tokens[-reach:])
            if any(stop in tail for stop in request.stop):
                return True
        row.completion.truncated = len(tokens) >= request.max_tokens
        return row.completion.truncated


def _most_pages(request: Request) -> int:
    """What one of its samples takes up at its limit. With that many, the oldest sample can always finish."""
    return pages_for(len(request.prompt)) + pages_for(request.max_tokens)
