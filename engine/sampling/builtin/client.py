"""The engine's side of the built-in sampler."""

from itertools import count

import trio

from engine.link import Link
from engine.messages import Completion, Request, Weights

# Each message carries a ticket, and its reply the same one. The reply to `Weights` is empty.
Ask = tuple[int, Request | Weights]
Reply = tuple[int, list[Completion]]


class BuiltinSampler:
    """Works while a task runs `listen`."""

    def __init__(self, link: Link[Reply]) -> None:
        self._link = link
        self._tickets = count()
        self._waiting: dict[int, trio.MemorySendChannel[list[Completion]]] = {}

    async def sample(self, request: Request) -> list[Completion]:
        return await self._ask(request)

    async def load(self, weights: Weights) -> None:
        await self._ask(weights)

    async def listen(self) -> None:
        while True:
            ticket, completions = await self._link.receive()
            self._waiting.pop(ticket).send_nowait(completions)

    async def _ask(self, message: Request | Weights) -> list[Completion]:
        ticket = next(self._tickets)
        self._waiting[ticket], reply = trio.open_memory_channel[list[Completion]](1)
        await self._link.send((ticket, message))
        return await reply.receive()
