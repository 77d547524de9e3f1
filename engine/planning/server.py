"""A server on the virtual clock: continuous batching within a cache, older steps first."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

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
        self._rows: list[
            tuple[float, int, _QueuedRequest]
        ] = []  # the pass after which each ends, and its length
        self._passes = 0.0  # decode passes so far
        self._held = 0.0  # tokens of cache that running requests have reserved
        self._read = 0.0  # cached tokens that one pass reads
        self._shared = 0.0  # those of them that are a prompt's second copy or later
        self._version = 0
        self._loading = list[tuple[int, trio.Event]]()

    async def answers(self, route: str) -> bool:
        return True

    async def sample(self, request: Request) -> list[Completion]:
        job = _QueuedRequest(request.step, next(self._numbers), len(request.prompt), self._lengths(request))
        heapq.heappush(self._waiting, job)
        self._wake.set()
        await job.done.wait()
        return [
            Completion(range(n), logprobs=[], versions=[job.version], truncated=False) for n in job.lengths
        ]

    async def load(self, weights: Weights) -> float:
        self._loading.append((weights.version, loaded := trio.Event()))
        self._wake.set()
        await loaded.wait()
        return 0.0

    async def run(self) -> None:
        while True:
            self._wake = trio.Event()
            if self._loading:
                await self._sync()
            elif tokens := self._admit():
                self._tally.work += tokens * self._costs.prefill
                await trio.sleep(tokens * self._costs.prefill)
            elif self._rows:
                await self._decode()
            else:
                await self._wake.wait()

    async def _sync(self) -> None:
        costs = self._costs
        version, loaded = self._loading.pop()
        await trio.sleep(costs.sync)
        self._version = version
        loaded.set()
        again = max(0, self._read - self._shared) * costs.prefill if costs.retracts else 0
        self._tally.syncing += costs.sync + again
        await trio.sleep(again)

    def _admit(self) -> int:
        """Starts the waiting requests that fit, and returns their prompts' tokens."""
        tokens = 0
        while self._waiting:
            job = self._waiting[0]
            need = job.prompt + sum(job.lengths)
            rows = len(self._rows) + len(job.lengths)
            if self._rows and (
                self._held + need > self._costs.cache_tokens or rows > self._costs.max_running
            ):
                break
            heapq.heappop(self._waiting)
            job.running = len(job.lengths)
            job.version = self._version
            for length in job.lengths:
                heapq.heappush(self._rows, (self._passes + length, length, job))
            self._held += need
            self._read += job.prompt * job.running
            self._shared += job.prompt * (job.running - 1)
            tokens += job.prompt
        return tokens

    async def _decode(self) -> None:
        """Runs until the next sample ends, or something arrives."""
        costs = self._costs
        rows = len(self._rows)
        end = self._rows[0][0]
        passes = end - self._passes
        start = trio.current_time()
        marginal = rows * costs.row + (self._read + rows * passes / 2) * costs.cached
        with trio.move_on_after(passes * (costs.fixed + marginal)) as finished:
            await self._wake.wait()
        if finished.cancelled_caught:
            self._passes = end
        else:
            passes = min(passes, (trio.current_time() - start) / (costs.fixed + marginal))
            self._passes = min(end, self._passes + passes)
        self._read += rows * passes
        full = min(1, max(self._held / costs.cache_tokens, rows / costs.max_running))
        self._tally.work += passes * (costs.fixed * full + marginal)
        self._drop_ended()

    def _drop_ended(self) -> None:
        while self._rows and self._rows[0][0] <= self._passes:
            _, length, job = heapq.heappop(self._rows)
            job.running -= 1
            self._read -= job.prompt + length
            self._held -= length
            if job.running:
                self._shared -= job.prompt
            else:
                self._held -= job.prompt
                job.done.set()
