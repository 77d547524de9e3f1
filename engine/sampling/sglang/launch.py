"""Fills a fleet with servers: starts them, or attaches to the user's."""

import os
import resource
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from engine.config import Config
from engine.errors import AzrError, Died
from engine.messages import SamplerBudget
from engine.node.children import Children, python_module
from engine.node.placement import Devices, Placement
from engine.node.restarts import Restarts
from engine.sampling.sglang import broadcast
from engine.sampling.sglang.command import start_server
from engine.sampling.sglang.fleet import Fleet, Member
from engine.sampling.sglang.http import Client
from engine.sampling.sglang.server import SglangServer
from engine.sampling.sglang.shared_memory import unlink_shared_files
from engine.support.activity import Activity
from engine.support.concurrency import background

_POLL_SECONDS = 0.25


@dataclass
class FleetLauncher:
    """Opens a fleet, and a new server for each member that loses its own."""

    config: Config
    model: Path
    placement: Placement
    budget: SamplerBudget
    logs: Path
    scratch: Path
    activity: Activity
    restarts: Restarts

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Fleet]:
        # Each open request holds a descriptor, and there may be thousands.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        count = len(self.config.sampler.urls or self.placement.samplers)
        members = [Member(_name(index), partial(self._open_server, index)) for index in range(count)]
        self._fleet = Fleet(members, self.config, self.activity, self.restarts)
        async with background(*(partial(self._fleet.tend, member) for member in members)):
            yield self._fleet

    @asynccontextmanager
    async def _open_server(self, index: int, has_served: bool) -> AsyncIterator[SglangServer]:
        urls = self.config.sampler.urls
        async with background() as nursery:
            children = Children(nursery, self.logs)
            if urls:
                server = SglangServer(Client(urls[index]))
            else:
                server, process_id = await self._start(children, index)
            with closing(server.client):
                self.activity.servers[_name(index)] = server.url
                if urls:
                    await self._await_users_server(server, has_served)
                else:
                    await self._await_own_server(server)
                    await trio.to_thread.run_sync(unlink_shared_files, process_id)
                await self._warm_up(server)
                if self.config.sampler.sync == "broadcast":
                    await self._start_sender(children, index, server)
                yield server

    async def _start(self, children: Children, index: int) -> tuple[SglangServer, int]:
        """Starts a server, and gives it with its process's id."""
        key = secrets.token_hex(16)
        devices = self.placement.samplers[index]
        url, process_id = await start_server(
            children,
            _name(index),
            self.config,
            self.model,
            devices,
            self.budget,
            key=key,
            scratch=self.scratch,
        )
        shares_cores = self.config.takes_turns and not devices.gpus
        return SglangServer(Client(url, key), process_id if shares_cores else None), process_id

    async def _await_own_server(self, server: SglangServer) -> None:
        """Waits for as long as it takes: the process has a supervisor, and the run a stall watch."""
        while True:
            with trio.move_on_after(self.config.sampler.patience_seconds):
                if await server.answers("model_info"):
                    return
            await trio.sleep(_POLL_SECONDS)

    async def _await_users_server(self, server: SglangServer, has_served: bool) -> None:
        """Waits out the patience. One that has served may stay away for as long as another serves."""
        patience = self.config.sampler.patience_seconds
        deadline = trio.current_time() + patience
        while True:
            with trio.move_on_after(patience):
                ready = await server.recovers() if has_served else await server.answers("model_info")
                if ready:
                    return
            if has_served and self._fleet.serving():
                deadline = trio.current_time() + patience
            elif trio.current_time() > deadline:
                raise AzrError(
                    f"No SGLang server answers at {server.url}. Start it, or correct sampler.urls."
                )
            await trio.sleep(_POLL_SECONDS)

    async def _warm_up(self, server: SglangServer) -> None:
        with trio.move_on_after(self.config.sampler.load_seconds) as deadline:
            await server.warm_up()
        if deadline.cancelled_caught:
            raise Died(f"SGLang at {server.url} hung on its first request.")

    async def _start_sender(self, children: Children, index: int, server: SglangServer) -> None:
        """Starts the process that broadcasts weights to this server, on one of the learner's GPUs."""
        gpus = self.placement.learner.gpus
        devices = Devices([gpus[index % len(gpus)]] if gpus else [], threads=1)
        with trio.move_on_after(self.config.sampler.load_seconds):
            setup = await broadcast.prepare(server.client, self.config.dtype)
            link = await children.link(setup, broadcast.SenderReply)
            command = [*python_module("engine.sampling.sglang.sender"), link.address]
            env = devices.env(loopback=setup.host.startswith("127."))
            # SGLang turns this off, and both ends of a group must agree.
            env["NCCL_CUMEM_ENABLE"] = os.environ.get("NCCL_CUMEM_ENABLE", "0")
            await children.start(f"sender-of-{_name(index)}", command, env)
            await broadcast.join(server.client, link, setup, backend="nccl" if gpus else "gloo")
            server.transfer = partial(broadcast.transfer, server.client, link, setup.dtype)
            return
        raise Died(f"SGLang at {server.url} did not join the broadcast. It must be able to reach this node.")


def _name(index: int) -> str:
    return f"sglang-server-{index}"
