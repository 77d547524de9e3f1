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
from engine.node.placement import Devices
from engine.support.activity import Busy
from engine.support.concurrency import background

_MODULE = "engine.learning"


class LearnerClient:
    """`versions` opens with the one that the learner starts at. It and `saves` end once it has stopped."""

    def __init__(self, link: ChildLink[Report], busy: Busy) -> None:
        self._link = link
        self._busy = busy
        # The schedule bounds both.
        self._published, self.versions = trio.open_memory_channel[Published](math.inf)
        self._saved, self.saves = trio.open_memory_channel[Saved](math.inf)

    async def send(self, batch: Batch) -> None:
        self._busy.add(1)
        await self._link.send(batch)

    async def stop(self) -> None:
        await self._link.send(Stop())

    async def listen(self) -> None:
        try:
            while True:
                match await self._link.receive():
                    case Trained():
                        self._busy.add(-1)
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
    """Raises `Died` if a rank does. Under a launcher, rank 0 must land on this node."""
    settings = setup.config.learner
    async with background() as nursery:
        children = Children(nursery, logs)
        link = await children.link(setup, Report)
        if settings.launcher:
            # torchrun would answer a scheduler's SIGTERM by ending the ranks before they checkpoint.
            env = devices.env(loopback=False) | {"PET_SIGNALS_TO_HANDLE": "SIGINT,SIGHUP,SIGQUIT"}
            if devices.gpus:
                del env["CUDA_VISIBLE_DEVICES"]  # Each node's is the launcher's business.
            await children.start("learner", [*settings.launcher, "-m", _MODULE, link.address], env)
        else:
            count = settings.ranks or 1
            rendezvous = f"file://{setup.snapshots}/ranks-{secrets.token_hex(4)}"
            for rank in map(str, range(count)):
                env = {
                    "RANK": rank,
                    "LOCAL_RANK": rank,
                    "WORLD_SIZE": str(count),
                    "AZR_RENDEZVOUS": rendezvous,
                }
                name = f"learner-{rank}" if count > 1 else "learner"
                await children.start(name, [*python_module(_MODULE), link.address], devices.env() | env)
        ranks = LearnerClient(link, busy)
        nursery.start_soon(ranks.listen)
        yield ranks
