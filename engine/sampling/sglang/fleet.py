"""Routes requests among servers, keeps them on the current weights, and takes a failed one out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

import structlog
import trio

from engine.errors import Died, first
from engine.messages import Completion, Request, Weights
from engine.sampling.sglang.http import Fault
from engine.sampling.sglang.server import Server
from engine.support.concurrency import Level

log = structlog.get_logger()

_RETRY_DELAYS = (0.0, 0.5, 1.0, 2.0)
_LOAD_PATIENCE = 5  # times the patience, since a large model may be read from a network file system

# Starts a server or attaches to one, and yields once it answers. Its argument: whether it has served before.
Life = Callable[[bool], AbstractAsyncContextManager[Server]]


@dataclass(eq=False)
class Member:
    """One place in the fleet, which servers fill one after another."""

    name: str
    life: Life
    server: Server | None = None
    weights: Weights | None = None  # None until its server has the fleet's current ones
    mismatch: float = 0.0  # on the check text of the last version that it loaded
    has_served: bool = False  # whether any of its servers has served
    failure: BaseException | None = None
    open_samples: int = 0
    requests: set[trio.CancelScope] = field(default_factory=set)


class Fleet:
    """A `Sampler`, while a task runs `tend` on each member.

    `load` returns only once every serving member has the weights, and a member joins only with the current
    ones. So no request reaches a server that is behind.
    """

    def __init__(
        self,
        members: Sequence[Member],
        patience: float,
        on_restart: Callable[[str, BaseException], None],
        on_retry: Callable[[], None],
    ) -> None:
        self.members = members
        self._patience = patience
        self._on_restart = on_restart
        self._on_retry = on_retry
        self._weights: Weights | None = None
        self._changes = Level()

    async def sample(self, request: Request) -> list[Completion]:
        """All of a request's samples go to one server, the least loaded, and share its prefix cache."""
        delays = iter(_RETRY_DELAYS)
        failed = None
        while True:
            while not (serving := [member for member in self.members if member.weights]):
                await self._change()
            member = min(serving, key=lambda member: (member is failed, member.open_samples))
            server = member.server
            delay = 0.0
            try:
                if completions := await self._send(member, request):
                    return completions
            except* Died as deaths:
                if member.server is server:
                    self._take_out(member, first(deaths))
            except* Fault as faults:
                if (delay := next(delays, -1)) < 0:
                    raise
                log.debug("request failed", server=member.name, cause=str(first(faults)))
            failed = member
            self._on_retry()
            await trio.sleep(delay)

    async def load(self, weights: Weights) -> float:
        """Returns the worst server's mismatch."""
        self._weights = weights
        self._announce()
        while True:
            # One that is starting again is not waited for. One that is reading an older version is.
            awaited = [member for member in self.members if member.server or not member.has_served]
            if awaited and all(member.weights is weights for member in awaited):
                return max(member.mismatch for member in awaited)
            await self._change()

    async def tend(self, member: Member) -> None:
        """A member that fails before it has ever served is misconfigured, so that ends the run."""
        while True:
            try:
                async with member.life(member.has_served) as server:
                    member.server = server
                    member.failure = None
                    try:
                        await self._keep_current(member, server)
                    finally:
                        member.server = None
                        self._take_out(member, None)
            except* (Died, Fault) as failures:
                if not member.has_served:
                    raise
                self._on_restart(member.name, first(failures))

    async def _send(self, member: Member, request: Request) -> list[Completion] | None:
        """None: the member was taken out meanwhile."""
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

    async def _keep_current(self, member: Member, server: Server) -> None:
        """Loads and health checks take turns, because a paused server fails its check."""
        while not member.failure:
            if (weights := self._weights) is not member.weights and weights:
                with trio.move_on_after(_LOAD_PATIENCE * self._patience) as deadline:
                    member.mismatch = await server.load(weights)
                if deadline.cancelled_caught:
                    raise Died(f"SGLang at {server.url} hung while loading version {weights.version}.")
                if not member.failure and (member.weights or weights is self._weights):
                    member.weights = weights
                    member.has_served = True
                    self._announce()
                continue
            async with trio.open_nursery() as nursery:
                if member.weights:
                    nursery.start_soon(self._watch, server)
                while self._weights is member.weights and not member.failure:
                    await self._change()
                nursery.cancel_scope.cancel()
        raise member.failure

    async def _watch(self, server: Server) -> None:
        with trio.move_on_after(self._patience) as deadline:
            while True:
                await trio.sleep(self._patience / 8)
                if await server.answers("health"):
                    deadline.relative_deadline = self._patience
        raise Died(f"SGLang at {server.url} has not answered for {self._patience:g} s.")

    def _take_out(self, member: Member, failure: BaseException | None) -> None:
        member.weights = None
        member.failure = failure
        for scope in member.requests:
            scope.cancel()
        self._announce()

    def _announce(self) -> None:
        self._changes.rise(self._changes.value + 1)

    async def _change(self) -> None:
        await self._changes.reach(self._changes.value + 1)
