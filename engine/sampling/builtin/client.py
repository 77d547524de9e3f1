"""The engine's side of the built-in sampler."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path

import trio

from engine.config import Config
from engine.messages import Completion, Request, SamplerSetup, Weights
from engine.node.children import Children, python_module
from engine.node.link import ChildLink
from engine.node.placement import Devices
from engine.support.concurrency import background

# Each message carries a ticket, and its reply the same one. The reply to `Weights` is their mismatch.
Ask = tuple[int, Request | Weights]
_Result = list[Completion] | float
Reply = tuple[int, _Result]


class BuiltinSampler:
    """A `Sampler` over the link to the sampler's process. It works while a task runs `listen`."""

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


@asynccontextmanager
async def open_builtin(
    config: Config, model: Path, devices: Devices, logs: Path
) -> AsyncIterator[BuiltinSampler]:
    """Starts the sampler's process, with the model's own weights."""
    async with background() as nursery:
        children = Children(nursery, logs)
        link = await children.link(SamplerSetup(config, str(model)), Reply)
        await children.start(
            "sampler", [*python_module("engine.sampling.builtin"), link.address], devices.env()
        )
        sampler = BuiltinSampler(link)
        nursery.start_soon(sampler.listen)
        yield sampler
