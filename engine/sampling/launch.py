"""Starts the samplers, or attaches to them."""

import os
import resource
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from engine.config import Config
from engine.errors import AzrError, Died
from engine.messages import SamplerSetup
from engine.node.children import Children, python_module
from engine.node.placement import SAMPLER_SHARE, Devices, Placement
from engine.node.restarts import Restarts
from engine.sampling import Sampler
from engine.sampling.builtin.client import BuiltinSampler, Reply
from engine.sampling.sglang import broadcast
from engine.sampling.sglang.fleet import Fleet, Member
from engine.sampling.sglang.http import Client
from engine.sampling.sglang.server import Server
from engine.support.activity import Activity
from engine.support.concurrency import background

# The key stays off the command line, where every user of the node could read it.
_LAUNCH = (
    "import os, runpy, sys; sys.argv += ['--api-key', os.environ.pop('AZR_SERVER_KEY')]; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


@dataclass
class Samplers:
    config: Config
    model: Path
    placement: Placement
    logs: Path
    scratch: Path
    activity: Activity
    restarts: Restarts

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Sampler]:
        """Yields at once, while the samplers start. SGLang servers serve only after a first `load`."""
        settings = self.config.sampler
        async with background() as nursery:
            if settings.backend == "builtin":
                children = Children(nursery, self.logs)
                link = await children.link(SamplerSetup(self.config, str(self.model)), Reply)
                command = [*python_module("engine.sampling.builtin"), link.address]
                await children.start("sampler", command, self.placement.samplers[0].env())
                builtin = BuiltinSampler(link)
                nursery.start_soon(builtin.listen)
                yield builtin
                return
            # Each open request holds a descriptor, and there may be thousands.
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            places = {
                f"sglang-server-{i}": place
                for i, place in enumerate(settings.urls or self.placement.samplers)
            }
            members = [Member(name, partial(self._life, name, place)) for name, place in places.items()]
            self._fleet = Fleet(
                members, settings.patience_seconds, self.restarts.spend, self.activity.count_retry
            )
            for member in members:
                nursery.start_soon(self._fleet.tend, member)
            yield self._fleet

    @asynccontextmanager
    async def _life(self, name: str, place: object, has_served: bool) -> AsyncIterator[Server]:
        async with background() as nursery:
            children = Children(nursery, self.logs)
            key = None
            if isinstance(place, Devices):
                key = secrets.token_hex(16)
                place = await self.start_sglang(children, name, place, key)
            async with aclosing(Client(str(place), key)) as client:
                server = Server(client)
                self.activity.servers[name] = client.url
                await self._wait_for(server, has_served)
                if self.config.sampler.sync == "broadcast":
                    await self._start_sender(children, name, server)
                yield server

    async def _wait_for(self, server: Server, has_served: bool) -> None:
        """A server that azr started has a supervisor. Any other may stay away while the rest can serve."""
        patience = self.config.sampler.patience_seconds
        deadline = trio.current_time() + patience
        while True:
            with trio.move_on_after(patience):
                if await (
                    server.recovers()
                    if has_served and self.config.sampler.urls
                    else server.answers("model_info")
                ):
                    return
            if not self.config.sampler.urls or (has_served and any(m.weights for m in self._fleet.members)):
                deadline = trio.current_time() + patience
            elif trio.current_time() > deadline:
                raise AzrError(
                    f"No SGLang server answers at {server.url}. Start it, or correct sampler.urls."
                )
            await trio.sleep(0.25)

    async def _start_sender(self, children: Children, name: str, server: Server) -> None:
        gpus = self.placement.learner.gpus
        devices = Devices(gpus and [gpus[list(self.activity.servers).index(name) % len(gpus)]], threads=1)
        with trio.move_on_after(5 * self.config.sampler.patience_seconds):
            setup = await broadcast.prepare(server.client, self.config.dtype)
            link = await children.link(setup, broadcast.SenderReply)
            command = [*python_module("engine.sampling.sglang.sender"), link.address]
            # SGLang turns this off, and both ends of a group must agree.
            env = devices.env(loopback=setup.host.startswith("127."))
            env["NCCL_CUMEM_ENABLE"] = os.environ.get("NCCL_CUMEM_ENABLE", "0")
            await children.start(f"sender-of-{name}", command, env)
            await broadcast.join(server.client, link, setup, "nccl" if gpus else "gloo")
            server.transfer = partial(broadcast.transfer, server.client, link, setup.dtype)
            return
        raise Died(f"SGLang at {server.url} did not join the broadcast. It must be able to reach this node.")

    async def start_sglang(self, children: Children, name: str, devices: Devices, key: str) -> str:
        """Returns the server's URL, at which it answers once it has loaded."""
        config = self.config
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        python = await trio.Path(config.sampler.python or sys.executable).expanduser()
        env = devices.env() | {
            "AZR_SERVER_KEY": key,
            # The default rendezvous is a TCP store that listens on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self.scratch / name}-{port}",
            # SGLang builds kernels with programs from its own environment, such as ninja.
            "PATH": os.pathsep.join([str((await python.absolute()).parent), *os.get_exec_path()]),
        }
        flags = f"--host 127.0.0.1 --port {port} --dtype {config.dtype}"
        flags += " --grammar-backend none --log-level warning"
        flags += f" --enable-priority-scheduling --enable-metrics --tp-size {len(devices.gpus) or 1}"
        if config.learner.lora_rank:
            flags += f" --enable-lora --max-lora-rank {config.learner.lora_rank}"
            flags += " --lora-target-modules q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"
            # One for each version that open steps may use, and one for the base, which health checks use.
            flags += f" --lora-strict-loading --max-loras-per-batch {config.max_lag + 2}"
        if not devices.gpus:
            env["SGLANG_USE_CPU_ENGINE"] = "1"
            flags += (
                " --device cpu --attention-backend torch_native --sampling-backend pytorch --sleep-on-idle"
            )
            flags += " --disable-overlap-schedule --max-running-requests 64 --lora-backend torch_native"
            flags += f" --max-total-tokens {max(16384, 2 * config.selfplay.longest)}"
        elif devices.shared:
            flags += f" --mem-fraction-static {SAMPLER_SHARE}"
        command = [str(python), "-P", "-c", _LAUNCH, "sglang.launch_server", "--model-path", str(self.model)]
        await children.start(name, [*command, *flags.split(), *config.sampler.flags], env)
        return f"http://127.0.0.1:{port}"
