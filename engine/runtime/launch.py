"""Starts the learner and the samplers."""

import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from engine.config import Config
from engine.errors import AzrError
from engine.link import Link
from engine.messages import Batch, LearnerSetup, SamplerSetup, Update, Weights
from engine.runtime.children import Children
from engine.runtime.placement import Seat
from engine.sampling import Sampler, sglang
from engine.sampling.builtin.client import BuiltinSampler, Reply

# How long servers that the user started may take to answer. One that azr starts has a supervisor instead.
_ATTACH_SECONDS = 10


class Ranks:
    """The learner, as the engine sees it: every rank gets every batch, and rank 0 answers."""

    def __init__(self, links: list[Link[tuple[Weights, Update]]]) -> None:
        self._links = links

    async def send(self, batch: Batch) -> None:
        for link in self._links:
            await link.send(batch)

    async def receive(self) -> tuple[Weights, Update]:
        return await self._links[0].receive()


async def start_learner(
    children: Children, config: Config, model: Path, scratch: Path, seats: list[Seat]
) -> Ranks:
    links = []
    for rank, seat in enumerate(seats):
        name = f"learner-{rank}" if len(seats) > 1 else "learner"
        setup = LearnerSetup(config, rank, str(model), str(scratch))
        links.append(
            await children.start_linked(name, "engine.learning", seat.env(), setup, tuple[Weights, Update])
        )
    return Ranks(links)


@asynccontextmanager
async def open_sampler(
    children: Children, config: Config, model: Path, scratch: Path, seats: list[Seat]
) -> AsyncIterator[Sampler]:
    if config.sampler.backend == "builtin":
        setup = SamplerSetup(config, str(model))
        builtin = BuiltinSampler(
            await children.start_linked("sampler", "engine.sampling.builtin", seats[0].env(), setup, Reply)
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(builtin.listen)
            yield builtin
            nursery.cancel_scope.cancel()
        return

    urls = config.sampler.urls or [
        await start_sglang(children, f"sglang-server-{index}", config, model, scratch, seat)
        for index, seat in enumerate(seats)
    ]
    async with sglang.connect(urls) as fleet:
        for server in fleet.servers:
            with trio.move_on_after(_ATTACH_SECONDS if config.sampler.urls else float("inf")) as waiting:
                while not await server.is_up():  # noqa: ASYNC110 (polling is all that HTTP offers)
                    await trio.sleep(0.25)
            if waiting.cancelled_caught:
                raise AzrError(
                    f"No SGLang server answers at {server.url}. Start it, or correct sampler.urls."
                )
        yield fleet


async def start_sglang(
    children: Children, name: str, config: Config, model: Path, scratch: Path, seat: Seat
) -> str:
    """Returns the server's URL, at which it answers once it has loaded."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # The default rendezvous is a TCP store that listens on every interface.
    env = seat.env() | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch / name}"}
    flags = f"--host 127.0.0.1 --port {port} --dtype bfloat16 --grammar-backend none --log-level warning"
    flags += " --enable-priority-scheduling --enable-metrics"
    if not seat.gpu:
        env["SGLANG_USE_CPU_ENGINE"] = "1"
        flags += " --device cpu --attention-backend torch_native --sampling-backend pytorch --sleep-on-idle"
        flags += " --disable-overlap-schedule --max-running-requests 64"
        flags += f" --max-total-tokens {max(16384, 2 * config.selfplay.longest)}"
    elif seat.shared:
        flags += " --mem-fraction-static 0.3"
    python = await trio.Path(config.sampler.python or sys.executable).expanduser()
    # SGLang builds kernels with programs from its own environment, such as ninja.
    env["PATH"] = os.pathsep.join([str((await python.absolute()).parent), *os.get_exec_path()])
    command = [str(python), "-P", "-m", "sglang.launch_server", "--model-path", str(model), *flags.split()]
    await children.start(name, [*command, *config.sampler.flags], env)
    return f"http://127.0.0.1:{port}"
