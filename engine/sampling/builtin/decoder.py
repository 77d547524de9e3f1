"""A running batch that requests join and leave between tokens."""

import heapq
from random import Random

import torch

from engine.messages import Completion, Request, SamplerBudget, Weights
from engine.model.structure import Model, is_packed
from engine.model.tokenizer import Tokenizer
from engine.sampling.builtin.drawing import draw, narrow
from engine.sampling.builtin.packed_batch import PackedBatch
from engine.sampling.builtin.plain_batch import PlainBatch
from engine.sampling.builtin.samples import OpenRequest, OpenSample, RunningBatch, Siblings
from engine.sampling.builtin.weights import load_weights, prepack


class Decoder:
    """Samples for many requests at once, a token at a time.

    Older steps go first. When the cache runs out, the youngest samples are set aside, and later go on from
    a prefill of all that they have written.

    Running requests keep their keys and values when the weights change. Requests share none, so a new one
    never reads what older weights made.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer, budget: SamplerBudget) -> None:
        prepack(model)
        self._model = model
        self._tokenizer = tokenizer
        self._budget = budget
        self._version = 0
        self._open: dict[int, OpenRequest] = {}  # by ticket
        self._waiting: list[tuple[tuple[int, int, int], Siblings]] = []  # a heap
        self._batch: RunningBatch = (PackedBatch if is_packed(model) else PlainBatch)(model, budget)

    @property
    def idle(self) -> bool:
        return not self._open

    def submit(self, ticket: int, request: Request) -> None:
        opened = self._open[ticket] = OpenRequest(ticket, request, unfinished=request.n)
        samples = []
        for index in range(request.n):
            tokens: list[int] = []
            completion = Completion(tokens, logprobs=[], versions=[], truncated=False)
            opened.completions.append(completion)
            samples.append(OpenSample(opened, index, completion, tokens, Random(f"{request.seed}/{index}")))
        together = self._batch.most_siblings(request)
        for start in range(0, request.n, together):
            self._queue(samples[start : start + together])

    @torch.inference_mode()
    def cancel(self, ticket: int) -> bool:
        """Drops a request, which then gets no reply. False: it has had its reply already."""
        opened = self._open.pop(ticket, None)
        self._batch.stop([sample for sample in self._batch.samples if sample.opened is opened])
        return opened is not None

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
        if joined := self._admit():
            samples = [sample for siblings in joined for sample in siblings]
            logits_RV = self._batch.prefill(joined)
        else:
            for siblings in self._batch.make_room():
                self._queue(siblings)
            samples = self._batch.samples
            if not samples:
                return []
            logits_RV = self._batch.decode()
        requests = [sample.request for sample in samples]
        narrow(logits_RV, requests)
        temperatures = [request.temperature or 1 for request in requests]
        tokens, logprobs = draw(logits_RV, temperatures, [sample.rng.random() for sample in samples])
        for sample, token, logprob in zip(samples, tokens, logprobs, strict=True):
            sample.tokens.append(token)
            sample.completion.logprobs.append(logprob)
            sample.completion.versions.append(self._version)
        return self._finish([sample for sample in samples if self._ended(sample)])

    def _finish(self, samples: list[OpenSample]) -> list[tuple[int, list[Completion]]]:
        self._batch.stop(samples)
        replies = []
        for sample in samples:
            opened = sample.opened
            opened.unfinished -= 1
            if not opened.unfinished:
                del self._open[opened.ticket]
                replies.append((opened.ticket, opened.completions))
        return replies

    def _queue(self, siblings: Siblings) -> None:
        heapq.heappush(self._waiting, (siblings[0].seniority, siblings))

    @torch.inference_mode()
    def _score(self, tokens: list[int]) -> list[float]:
        """The logprob of each token but the first."""
        logprobs_TV = self._batch.logits(tokens[:-1]).float().log_softmax(-1)
        logprobs: list[float] = logprobs_TV[range(len(logprobs_TV)), tokens[1:]].tolist()
        return logprobs

    def _admit(self) -> list[Siblings]:
        """Starts the oldest waiting samples, while they fit."""
        joined = []
        room = self._budget.prefill_tokens
        while self._waiting and room > 0:
            _, siblings = self._waiting[0]
            opened = siblings[0].opened
            if self._open.get(opened.ticket) is opened:  # or else it was cancelled
                if not self._batch.join(siblings):
                    break
                joined.append(siblings)
                room -= len(opened.request.prompt) + sum(len(sample.tokens) for sample in siblings)
            heapq.heappop(self._waiting)
        return joined

    def _ended(self, sample: OpenSample) -> bool:
        """Whether a sample is over. One that only the limit has ended is marked as truncated."""
        tokens = sample.completion.tokens
        request = sample.request
        if tokens[-1] in self._tokenizer.end_ids:
            return True
        if request.stop:
            # A token holds at least a byte, so a stop string that has just ended lies within this many.
            reach = 1 + max(len(stop.encode()) for stop in request.stop)
            tail = self._tokenizer.decode(tokens[-reach:])
            if any(stop in tail for stop in request.stop):
                return True
        sample.completion.truncated = len(tokens) >= request.max_tokens
        return sample.completion.truncated
