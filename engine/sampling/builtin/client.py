"""The engine's side of the built-in sampler."""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path

import trio

from engine.config import Config
from engine.messages import Cancel, Completion, Pause, Request, Resume, SamplerBudget, SamplerSetup, Weights
from engine.node.children import Children, python_module
from engine.node.link import ChildLink
from engine.node.placement import Devices, allocator_env
from engine.support.concurrency import background, each

# Each message carries a ticket, and each ticket gets one reply. The reply to `Weights` is their mismatch.
_Message = Request | Cancel | Weights | Pause | Resume
Ask = tuple[int, _Message]
_Result = list[Completion] | float | None
Reply = tuple[int, _Result]


class _SamplerProcess:
    """The messages to and from one process. They flow while tasks run `speak` and `listen`."""

    def __init__(self, link: ChildLink[Reply]) -> None:
        self.open_samples = 0
        self._link = link
        self._tickets = count()
        self._waiting: dict[int, trio.MemorySendChannel[_Result]] = {}
        self._outbox, self._unsent = trio.open_memory_channel[Ask](math.inf)  # The schedule bounds it.

    def tell(self, message: _Message) -> tuple[int, trio.MemoryReceiveChannel[_Result]]:
        """Sends a message after all earlier ones, even from a cancelled task.

        Returns its ticket, and the channel that gets its reply.
        """
        ticket = next(self._tickets)
        self._waiting[ticket], reply = trio.open_memory_channel[_Result](1)
        self._outbox.send_nowait((ticket, message))
        return ticket, reply

    async def ask(self, message: _Message) -> _Result:
        _, reply = self.tell(message)
        return await reply.receive()

    async def sample(self, request: Request) -> list[Completion]:
        ticket, reply = self.tell(request)
        self.open_samples += request.n
        try:
            completions = await reply.receive()
        except trio.Cancelled:
            self._outbox.send_nowait((ticket, Cancel()))
            raise
        finally:
            self.open_samples -= request.n
        assert isinstance(completions, list)
        return completions

    async def speak(self) -> None:
        async for ask in self._unsent:
            await self._link.send(ask)

    async def listen(self) -> None:
        while True:
            ticket, result = await self._link.receive()
            self._waiting.pop(ticket).send_nowait(result)


class BuiltinSampler:
    """A `Sampler` over one process for each GPU, or one for the CPU."""

    def __init__(self, processes: Sequence[_SamplerProcess]) -> None:
        self._processes = processes

    async def sample(self, request: Request) -> list[Completion]:
        process = min(self._processes, key=lambda process: process.open_samples)
        return await process.sample(request)

    async def load(self, weights: Weights) -> float:
        replies = await each(lambda process: process.ask(weights), self._processes)
        return max(mismatch for mismatch in replies if isinstance(mismatch, float))

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        try:
            await each(lambda process: process.ask(Pause()), self._processes)
            yield
        finally:
            for process in self._processes:
                process.tell(Resume())


@asynccontextmanager
async def open_builtin(
    config: Config, model: Path, places: Sequence[Devices], budget: SamplerBudget, logs: Path
) -> AsyncIterator[BuiltinSampler]:
    """Starts a process in each place, with the model's own weights."""
    async with background() as nursery:
        children = Children(nursery, logs)
        processes = []
        for index, devices in enumerate(places):
            link = await children.link(SamplerSetup(config, str(model), budget), Reply)
            name = f"sampler-{index}" if len(places) > 1 else "sampler"
            command = [*python_module("engine.sampling.builtin"), link.address]
            await children.start(name, command, devices.env() | allocator_env())
            process = _SamplerProcess(link)
            nursery.start_soon(process.speak)
            nursery.start_soon(process.listen)
            processes.append(process)
        yield BuiltinSampler(processes)
