"""The engine's side of the built-in sampler."""

from itertools import count

import trio

from engine.messages import Completion, Request, Weights
from engine.node.link import ChildLink

# Each message carries a ticket, and its reply the same one. The reply to `Weights` is their mismatch.
Ask = tuple[int, Request | Weights]
_Result = list[Completion] | float
Reply = tuple[int, _Result]


class BuiltinSampler:
    """Works while a task runs `listen`."""

    def __init__(self, link: ChildLink[Reply]) -> None:
        self._link = link
        self._tickets = count()
        self._waiting: dict[int, trio.MemorySendChannel[_Result]] = {}

    async def sample(self, request: Request) -> list[Completion]:
        completions = await self._ask(request)
        assert isinstance(completions, list)
        return completions

    async def load(self, weights: Weights) -> float:
        mismatch = await self._ask(weights)
        assert isinstance(mismatch, float)
        return mismatch

    async def listen(self) -> None:
        while True:
            ticket, result = await self._link.receive()
            self._waiting.pop(ticket).send_nowait(result)

    async def _ask(self, message: Request | Weights) -> _Result:
        ticket = next(self._tickets)
        self._waiting[ticket], reply = trio.open_memory_channel[_Result](1)
        await self._link.send((ticket, message))
        return await reply.receive()
