"""Starts the learner's ranks, and stands for them in the engine."""

import math
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from engine.messages import Batch, LearnerSetup, Published, Report, Saved, Stop, Trained
from engine.node.children import Children, python_module
from engine.node.link import ChildLink
from engine.node.placement import Devices, allocator_env
from engine.support.activity import Busy
from engine.support.concurrency import RisingValue, background

_MODULE = "engine.learning"


class LearnerClient:
    """The learner, as the engine sees it. It works while a task runs `listen`.

    `versions` opens with the one that the learner starts at. It and `saves` end once the learner has stopped.
    """

    def __init__(self, link: ChildLink[Report], busy: Busy) -> None:
        self._link = link
        self._busy = busy
        self._sent = 0
        self._trained = RisingValue()
        # The schedule bounds both.
        self._published, self.versions = trio.open_memory_channel[Published](math.inf)
        self._saved, self.saves = trio.open_memory_channel[Saved](math.inf)

    async def send(self, batch: Batch) -> None:
        self._busy.add(1)
        self._sent += 1
        await self._link.send(batch)

    async def catch_up(self) -> None:
        await self._trained.reach(self._sent)

    async def stop(self) -> None:
        await self._link.send(Stop())

    async def listen(self) -> None:
        try:
            while True:
                match await self._link.receive():
                    case Trained():
                        self._busy.add(-1)
                        self._trained.rise(self._trained.value + 1)
                    case Published() as published:
                        self._published.send_nowait(published)
                    case Saved() as saved:
                        self._saved.send_nowait(saved)
                    case _:
                        break
        finally:
            self._busy.add(-self._busy.inside)
        self._published.close()
        self._saved.close()


@asynccontextmanager
async def open_learner(
    setup: LearnerSetup, devices: Devices, logs: Path, busy: Busy
) -> AsyncIterator[LearnerClient]:
    """Starts the learner, and raises `Died` if a rank does. Rank 0 must land on this node."""
    async with background() as nursery:
        children = Children(nursery, logs)
        link = await children.link(setup, Report)
        if setup.config.learner.launcher:
            await _start_launcher(children, setup, devices, link.address)
        else:
            await _start_ranks(children, setup, devices, link.address)
        learner = LearnerClient(link, busy)
        nursery.start_soon(learner.listen)
        yield learner


async def _start_launcher(children: Children, setup: LearnerSetup, devices: Devices, address: str) -> None:
    # torchrun would answer a scheduler's SIGTERM by ending the ranks before they checkpoint.
    env = devices.env(loopback=False) | allocator_env() | {"PET_SIGNALS_TO_HANDLE": "SIGINT,SIGHUP,SIGQUIT"}
    if devices.gpus:
        # The launcher may hand it on to other nodes. Local ranks take the first GPUs, as they were placed.
        del env["CUDA_VISIBLE_DEVICES"]
    await children.start("learner", [*setup.config.learner.launcher, "-m", _MODULE, address], env)


async def _start_ranks(children: Children, setup: LearnerSetup, devices: Devices, address: str) -> None:
    count = setup.config.learner.ranks or 1
    rendezvous = f"file://{setup.snapshots}/ranks-{secrets.token_hex(4)}"
    for rank in range(count):
        env = devices.env() | allocator_env()
        env |= {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            "AZR_RENDEZVOUS": rendezvous,
        }
        name = f"learner-{rank}" if count > 1 else "learner"
        await children.start(name, [*python_module(_MODULE), address], env)
