"""Routes requests among servers, keeps them on the current weights, and takes a failed one out."""

import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import trio

from engine.config import Config
from engine.errors import Died, first
from engine.messages import Completion, Request, Weights
from engine.node.restarts import Restarts
from engine.sampling import Sampler
from engine.sampling.agreement import require_agreement
from engine.sampling.sglang.http import Fault
from engine.support import log
from engine.support.activity import Activity
from engine.support.concurrency import RisingValue, StoppableClock, background

_RETRY_DELAYS = (0.0, 0.5, 1.0, 2.0)
_HEALTH_CHECKS = 8  # in one span of the patience


class Server(Sampler, Protocol):
    """One server of a fleet: a real one, or the planner's model of one."""

    url: str

    async def answers(self, route: str) -> bool: ...


@dataclass(eq=False)
class Member:
    """One place in the fleet, which servers fill one after another."""

    name: str
    # Starts a server or attaches to one, and yields once it answers. Its argument is `has_served`.
    open_server: Callable[[bool], AbstractAsyncContextManager[Server]]
    server: Server | None = None
    weights: Weights | None = None  # None until its server has the fleet's current ones
    mismatch: float = 0.0  # on the check text of the last version that it loaded
    has_served: bool = False  # whether any of its servers has
    failure: BaseException | None = None
    paused: bool = False
    open_samples: int = 0
    requests: set[trio.CancelScope] = field(default_factory=set)


class Fleet:
    """A `Sampler` over several servers, while a task runs `tend` on each member.

    `load` returns only once every serving member has the weights, and a member joins only with the current
    ones. So no request reaches a server that is behind. Time spent paused counts toward no limit.
    """

    def __init__(
        self, members: Sequence[Member], config: Config, activity: Activity, restarts: Restarts
    ) -> None:
        self.members = members
        self._config = config
        self._activity = activity
        self._restarts = restarts
        self._weights: Weights | None = None
        self._changes = RisingValue()
        self._pause_wanted = False
        self._clock = StoppableClock()

    def serving(self) -> list[Member]:
        return [member for member in self.members if member.weights]

    async def sample(self, request: Request) -> list[Completion]:
        """Sends all of a request's samples to the least loaded server, where they share its prefix cache."""
        delays = list(_RETRY_DELAYS)
        failed = None
        while True:
            member = await self._least_loaded(avoid=failed)
            server = member.server
            delay = 0.0
            try:
                if completions := await self._send(member, request):
                    return completions
            except* Died as deaths:
                if member.server is server:
                    self._take_out(member, first(deaths))
            except* Fault as faults:
                if not delays:
                    raise
                delay = delays.pop(0)
                log.debug("request failed", server=member.name, cause=str(first(faults)))
            failed = member
            self._activity.retries += 1
            await trio.sleep(delay)

    async def load(self, weights: Weights) -> float:
        """Has every server load the weights, and returns the worst one's mismatch."""
        self._weights = weights
        self._announce()
        while True:
            # One that is starting again is not waited for. One that is reading an older version is.
            awaited = [member for member in self.members if member.server or not member.has_served]
            if awaited and all(member.weights is weights for member in awaited):
                return max(member.mismatch for member in awaited)
            await self._next_change()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Pauses every server. One that does not obey is taken out, and one that joins is paused too."""
        self._pause_wanted = True
        self._announce()
        try:
            with self._clock.stopped():
                while any(member.server and not member.paused for member in self.members):
                    await self._next_change()
                yield
        finally:
            self._pause_wanted = False
            self._announce()

    async def tend(self, member: Member) -> None:
        """Keeps a server in the member's place. One that fails before any has served there ends the run."""
        while True:
            try:
                async with member.open_server(member.has_served) as server:
                    member.server = server
                    member.failure = None
                    try:
                        async with background(partial(self._heed_pauses, member, server)):
                            await self._keep_current(member, server)
                    finally:
                        member.server = None
                        member.paused = False
                        self._take_out(member, failure=None)
            except* (Died, Fault) as failures:
                if not member.has_served:  # It is misconfigured.
                    raise
                self._restarts.spend(member.name, first(failures))

    async def _least_loaded(self, avoid: Member | None) -> Member:
        while not self.serving():
            await self._next_change()
        return min(self.serving(), key=lambda member: (member is avoid, member.open_samples))

    async def _send(self, member: Member, request: Request) -> list[Completion] | None:
        """The request's samples, or None if the member was taken out meanwhile."""
        assert member.server is not None
        with trio.CancelScope() as scope:
            member.requests.add(scope)
            member.open_samples += request.n
            try:
                return await member.server.sample(request)
            finally:
                member.requests.remove(scope)
                member.open_samples -= request.n
        return None

    async def _heed_pauses(self, member: Member, server: Server) -> None:
        patience = self._config.sampler.patience_seconds
        with trio.CancelScope() as limit:
            while True:
                limit.deadline = math.inf
                while not self._pause_wanted:
                    await self._next_change()
                limit.relative_deadline = patience
                async with server.paused():
                    limit.deadline = math.inf
                    member.paused = True
                    self._announce()
                    while self._pause_wanted:
                        await self._next_change()
                    member.paused = False
                    limit.relative_deadline = patience
        raise Died(f"SGLang at {server.url} has not answered for {patience:g} s, at a change of turn.")

    async def _keep_current(self, member: Member, server: Server) -> None:
        """Loads each version, and checks the server's health in between: a loading one would fail that."""
        while not member.failure:
            if self._weights and self._weights is not member.weights:
                await self._load_into(member, server, self._weights)
                continue
            async with trio.open_nursery() as nursery:
                if member.weights:
                    nursery.start_soon(self._watch_health, server)
                while self._weights is member.weights and not member.failure:
                    await self._next_change()
                nursery.cancel_scope.cancel()
        raise member.failure

    async def _load_into(self, member: Member, server: Server, weights: Weights) -> None:
        with self._clock.move_on_after(self._config.sampler.load_seconds) as deadline:
            member.mismatch = await server.load(weights)
        if deadline.cancelled_caught:
            raise Died(f"SGLang at {server.url} hung while loading version {weights.version}.")
        joining = member.weights is None
        if member.failure or (joining and weights is not self._weights):
            return
        if joining and member.has_served:  # No caller of `load` is waiting to see its mismatch.
            require_agreement(self._config, weights.version, member.mismatch)
        member.weights = weights
        member.has_served = True
        self._announce()

    async def _watch_health(self, server: Server) -> None:
        patience = self._config.sampler.patience_seconds
        while True:
            with self._clock.move_on_after(patience) as deadline:
                healthy = False
                while not healthy:
                    await self._clock.sleep(patience / _HEALTH_CHECKS)
                    healthy = await server.answers("health")
            if deadline.cancelled_caught:
                raise Died(f"SGLang at {server.url} has not answered for {patience:g} s.")

    def _take_out(self, member: Member, failure: BaseException | None) -> None:
        member.weights = None
        member.failure = failure
        for scope in member.requests:
            scope.cancel()
        self._announce()

    def _announce(self) -> None:
        self._changes.rise(self._changes.value + 1)

    async def _next_change(self) -> None:
        await self._changes.reach(self._changes.value + 1)
