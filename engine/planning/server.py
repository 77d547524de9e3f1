"""A server on the virtual clock: continuous batching within a cache, older steps first."""

import heapq
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import trio

from engine.messages import Completion, Request, Weights
from engine.planning.costs import ServerCosts


@dataclass(order=True)
class _QueuedRequest:
    """A request, by its sizes alone. Older steps sort first."""

    step: int
    number: int
    prompt: int
    lengths: list[int]
    running: int = 0
    version: int = 0
    done: trio.Event = field(default_factory=trio.Event)


class _ModelRow(NamedTuple):
    """A running sample. Those that end sooner sort first."""

    end: float  # the pass after which it does
    length: int
    job: _QueuedRequest


@dataclass
class Tally:
    """Seconds spent, summed over servers. `work` is what the requests would take on servers always full."""

    work: float = 0.0
    syncing: float = 0.0


class ModelServer:
    """A fleet's `Server`, while a task runs `run`. A request holds all the cache that it will need."""

    url = "simulated"

    def __init__(self, costs: ServerCosts, lengths: Callable[[Request], list[int]], tally: Tally) -> None:
        self._costs = costs
        self._lengths = lengths
        self._tally = tally
        self._numbers = count()
        self._wake = trio.Event()
        self._waiting: list[_QueuedRequest] = []
        self._rows: list[_ModelRow] = []
        self._passes = 0.0  # decode passes so far
        self._unfilled = 0.0  # tokens that must be prefilled before the next pass
        self._held = 0.0  # tokens of cache that running requests have reserved
        self._read = 0.0  # cached tokens that one pass reads
        self._shared = 0.0  # those of them that are a prompt's second copy or later
        self._version = 0
        self._loading = list[tuple[int, trio.Event]]()
        self._paused = False
        self._resumed = trio.Event()

    async def answers(self, route: str) -> bool:
        return True

    async def sample(self, request: Request) -> list[Completion]:
        lengths = self._lengths(request)
        job = _QueuedRequest(request.step, next(self._numbers), len(request.prompt), lengths)
        heapq.heappush(self._waiting, job)
        self._wake.set()
        await job.done.wait()
        return [Completion(range(n), logprobs=[], versions=[job.version], truncated=False) for n in lengths]

    async def load(self, weights: Weights) -> float:
        self._loading.append((weights.version, loaded := trio.Event()))
        self._wake.set()
        await loaded.wait()
        while self._paused:  # The check text waits for the samplers' turn.
            await self._resumed.wait()
        return 0.0

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        self._paused = True
        self._resumed = trio.Event()
        self._wake.set()
        try:
            await trio.sleep(self._costs.pause)
            yield
        finally:
            self._resumed.set()
            self._paused = False
            self._wake.set()

    async def run(self) -> None:
        while True:
            self._wake = trio.Event()
            if self._loading and (self._costs.loads_while_paused or not self._paused):
                await self._sync()
                continue
            self._admit()
            if self._paused or not self._rows:
                await self._wake.wait()
            elif self._unfilled:
                self._unfilled *= 1 - await self._work(self._unfilled * self._costs.passes.prefill)
            else:
                await self._decode()

    async def _work(self, seconds: float) -> float:
        """Works for this long, or until something arrives. Returns the share that it got done."""
        start = trio.current_time()
        with trio.move_on_after(seconds):
            await self._wake.wait()
            return min(1, (trio.current_time() - start) / seconds)
        return 1

    async def _sync(self) -> None:
        costs = self._costs
        version, loaded = self._loading.pop()
        await trio.sleep(costs.sync)
        self._version = version
        loaded.set()
        again = max(0, self._read - self._shared - self._unfilled) if costs.retracts else 0
        self._unfilled += again
        self._tally.syncing += costs.sync + again * costs.passes.prefill

    def _admit(self) -> None:
        """Starts the waiting requests that fit."""
        costs = self._costs
        was_prefilling = bool(self._unfilled)
        while self._waiting:
            job = self._waiting[0]
            need = job.prompt + sum(job.lengths)
            rows = len(self._rows) + len(job.lengths)
            if self._rows and (self._held + need > costs.cache_tokens or rows > costs.max_running):
                break
            heapq.heappop(self._waiting)
            job.running = len(job.lengths)
            job.version = self._version
            for length in job.lengths:
                heapq.heappush(self._rows, _ModelRow(self._passes + length, length, job))
            self._held += need
            self._read += job.prompt * job.running
            self._shared += job.prompt * (job.running - 1)
            self._unfilled += job.prompt
            self._tally.work += job.prompt * costs.passes.prefill
        if self._unfilled and not was_prefilling and costs.passes.launch:
            self._unfilled = max(self._unfilled, costs.passes.launch / costs.passes.prefill)

    async def _decode(self) -> None:
        """Runs until the next sample ends, or something arrives."""
        costs = self._costs.passes
        rows = len(self._rows)
        end = self._rows[0].end
        passes = end - self._passes
        read = self._read + rows * passes / 2
        if self._costs.reads_prompts_once:
            read -= self._shared
        seconds = costs.decode(rows, read)
        marginal = rows * costs.row + read * (costs.cached + costs.listing)
        done = await self._work(passes * seconds)
        passes *= done
        self._passes = end if done == 1 else min(end, self._passes + passes)
        self._read += rows * passes
        full = min(1, max(self._held / self._costs.cache_tokens, rows / self._costs.max_running))
        self._tally.work += passes * ((seconds - marginal) * full + marginal)
        self._drop_ended()

    def _drop_ended(self) -> None:
        while self._rows and self._rows[0].end <= self._passes:
            _, length, job = heapq.heappop(self._rows)
            job.running -= 1
            self._read -= job.prompt + length
            self._held -= length
            if job.running:
                self._shared -= job.prompt
            else:
                self._held -= job.prompt
                job.done.set()
