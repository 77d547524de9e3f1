"""A running batch that requests join and leave between tokens."""

import heapq
from dataclasses import dataclass, field
from itertools import accumulate
from random import Random

import torch
from torch import Tensor

from engine.errors import AzrError
from engine.messages import Completion, Request, SamplerBudget, Weights
from engine.model.attention import Causal
from engine.model.loading import Attend, Model, hidden_states
from engine.model.shape import Shape
from engine.model.tokenizer import Tokenizer
from engine.sampling.builtin import cache
from engine.sampling.builtin.weights import load_weights, prepack


@dataclass(eq=False)
class _RunningRequest:
    ticket: int
    request: Request
    running: int  # samples that have yet to end
    completions: list[Completion] = field(default_factory=list)


@dataclass
class _Row:
    """A running sample. `tokens` is its completion's own list."""

    job: _RunningRequest
    completion: Completion
    tokens: list[int]
    rng: Random


class Decoder:
    """Samples for many requests at once, a token at a time.

    Running requests keep their keys and values when the weights change. Requests share none, so a new one
    never reads what older weights made.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer, budget: SamplerBudget) -> None:
        prepack(model)
        self._model = model
        self._tokenizer = tokenizer
        self._budget = budget
        self._version = 0
        self._waiting: list[tuple[int, int, Request]] = []
        self._jobs: list[_RunningRequest] = []  # in the order of the cache of prompts
        self._rows: list[_Row] = []  # in the order of the cache of samples
        shape = Shape.of(model.config.to_dict())
        self._prompts = cache.KVCache(shape, model.device)
        self._samples = cache.KVCache(shape, model.device)

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._rows)

    def submit(self, ticket: int, request: Request) -> None:
        heapq.heappush(self._waiting, (request.step, ticket, request))

    def load(self, weights: Weights) -> float:
        """Changes the weights, and returns the mismatch on the version's check text."""
        load_weights(self._model, weights)
        self._version = weights.version
        return weights.check.mismatch(self._score(weights.check.tokens)) if weights.check else 0.0

    @torch.inference_mode()
    def advance(self) -> list[tuple[int, list[Completion]]]:
        """Runs the model once, on waiting prompts if any fit and else on the running samples."""
        jobs = self._admit()
        rows, logits_RV = self._prefill(jobs) if jobs else self._decode()
        temperatures = [row.job.request.temperature or 1 for row in rows]
        for row, logits_V in zip(rows, logits_RV, strict=True):
            narrow(logits_V, row.job.request)
        tokens, logprobs = draw(logits_RV, temperatures, [row.rng.random() for row in rows])
        for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
            row.tokens.append(token)
            row.completion.logprobs.append(logprob)
            row.completion.versions.append(self._version)
        self._drop_ended_rows(advanced=len(rows))
        return self._take_finished()

    def _drop_ended_rows(self, advanced: int) -> None:
        """Looks at the last `advanced` rows, which have just got a token."""
        # From the end, since the last row fills each gap.
        for index in reversed(range(len(self._rows) - advanced, len(self._rows))):
            if self._ended(self._rows[index]):
                self._rows[index].job.running -= 1
                self._rows[index] = self._rows[-1]
                self._rows.pop()
                self._samples.remove(index)

    def _take_finished(self) -> list[tuple[int, list[Completion]]]:
        """Removes the requests whose samples have all ended, and returns those with their tickets."""
        replies = []
        for index in reversed(range(len(self._jobs))):
            job = self._jobs[index]
            if not job.running:
                replies.append((job.ticket, job.completions))
                self._jobs[index] = self._jobs[-1]
                self._jobs.pop()
                self._prompts.remove(index)
        return replies

    @torch.inference_mode()
    def _score(self, tokens: list[int]) -> list[float]:
        """The logprob of each token but the first."""
        inputs = tokens[:-1]
        hidden_TE = self._run(inputs, list(range(len(inputs))), Causal([len(inputs)], self._model.device))
        logprobs_TV = self._model.get_output_embeddings()(hidden_TE).float().log_softmax(-1)
        logprobs: list[float] = logprobs_TV[range(len(inputs)), tokens[1:]].tolist()
        return logprobs

    def _admit(self) -> list[_RunningRequest]:
        """The oldest steps' requests, while they fit at their full length. A lone request always does."""
        admitted: list[_RunningRequest] = []
        budget = self._budget
        room = budget.prefill_tokens
        while self._waiting and room > 0:
            _, ticket, request = self._waiting[0]
            job = _RunningRequest(ticket, request, running=request.n)
            together = [*self._jobs, *admitted, job]
            rows = sum(other.running for other in together)
            tokens = len(together) * max(len(other.request.prompt) for other in together)
            tokens += rows * max(other.request.max_tokens for other in together)
            if len(together) > 1 and (rows > budget.max_running or tokens > budget.cache_tokens):
                break
            heapq.heappop(self._waiting)
            admitted.append(job)
            room -= len(request.prompt)
        return admitted

    def _prefill(self, jobs: list[_RunningRequest]) -> tuple[list[_Row], Tensor]:
        lengths = [len(job.request.prompt) for job in jobs]
        tokens = [token for job in jobs for token in job.request.prompt]
        positions = [position for length in lengths for position in range(length)]
        rows = []
        last_tokens = []
        for job, end in zip(jobs, accumulate(lengths), strict=True):
            for index in range(job.request.n):
                sampled: list[int] = []
                completion = Completion(sampled, logprobs=[], versions=[], truncated=False)
                job.completions.append(completion)
                rows.append(
                    _Row(job, completion, sampled, Random(f"{job.request.seed}/{job.request.first + index}"))
                )
                last_tokens.append(end - 1)
        hidden_TE = self._run(tokens, positions, cache.prefill(self._prompts, lengths))
        self._jobs += jobs
        self._rows += rows
        self._samples.resize(self._samples.lengths + [0] * len(rows))
        return rows, self._model.get_output_embeddings()(hidden_TE[last_tokens])

    def _decode(self) -> tuple[list[_Row], Tensor]:
        places = {job: index for index, job in enumerate(self._jobs)}
        tokens = [row.completion.tokens[-1] for row in self._rows]
        positions = [len(row.job.request.prompt) + len(row.completion.tokens) - 1 for row in self._rows]
        attend = cache.decode(self._prompts, self._samples, [places[row.job] for row in self._rows])
        return self._rows.copy(), self._model.get_output_embeddings()(self._run(tokens, positions, attend))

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


def narrow(logits_V: Tensor, request: Request) -> None:
    """Rules out all tokens but the likeliest one, or but the nucleus, if the request says so."""
    if not request.temperature:
        logits_V[torch.arange(len(logits_V), device=logits_V.device) != logits_V.argmax()] = -torch.inf
    elif request.top_p < 1:
        probs_V, order_V = (logits_V.float() / request.temperature).softmax(-1).sort(descending=True)
        logits_V[order_V[probs_V.cumsum(-1) - probs_V >= request.top_p]] = -torch.inf


def draw(
    logits_RV: Tensor, temperatures: list[float], uniforms: list[float]
) -> tuple[list[int], list[float]]:
    """A token for each row, by inverse CDF, and its logprob. That takes one random number a row, not V."""
    temperatures_R1, uniforms_R1 = torch.tensor([temperatures, uniforms], device=logits_RV.device)[..., None]
    probs_RV = (logits_RV / temperatures_R1).softmax(-1)
    cumulative_RV = probs_RV.cumsum(-1)
    if not cumulative_RV[:, -1].isfinite().all():
        raise AzrError("The model's logits are not finite. Lower learner.learning_rate.")
    # Above 0 and at most the total, so that the token found has a probability above 0.
    mass_R1 = uniforms_R1.clamp(1e-30, 1) * cumulative_RV[:, -1:]
    tokens_R1 = torch.searchsorted(cumulative_RV, mass_R1)
    return tokens_R1[:, 0].tolist(), probs_RV.gather(1, tokens_R1)[:, 0].log().tolist()
