"""Pauses one SGLang server, for the learner's turn and for a change of weights, which may overlap."""

import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Literal

import trio

from engine.errors import AzrError
from engine.sampling.sglang.http import Client

# in_place keeps the requests' cache. retract frees it, and they are prefilled again afterwards.
Mode = Literal["in_place", "retract"]


class Pauses:
    """Keeps a server paused until the last reason for it has gone.

    A paused scheduler spins. Where its core is wanted, `process_id` names the server, and the scheduler is
    suspended for the learner's turn.
    """

    def __init__(self, client: Client, process_id: int | None = None) -> None:
        self._client = client
        self._process_id = process_id
        self._modes: set[Mode] = set()
        self._changing = trio.StrictFIFOLock()  # Calls on different connections could overtake each other.

    @asynccontextmanager
    async def hold(self, mode: Mode) -> AsyncIterator[None]:
        try:
            await self._begin(mode)
            yield
            await self._end(mode)
        except BaseException:
            # The server may be someone else's, so it is not left paused.
            with trio.move_on_after(2, shield=True), suppress(AzrError):
                await self._end(mode)
            raise

    async def _begin(self, mode: Mode) -> None:
        async with self._changing:
            running = not self._modes
            self._modes.add(mode)
            if mode == "retract":
                self._signal_scheduler(signal.SIGCONT)
                await self._client.post("pause_generation", mode=mode)
            elif running:
                await self._client.post("pause_generation", mode=mode)
                # That only queues the order. The scheduler answers this call once it has obeyed.
                await self._client.get("server_info")
                self._signal_scheduler(signal.SIGSTOP)

    async def _end(self, mode: Mode) -> None:
        self._modes.discard(mode)
        async with self._changing:
            if self._modes == {"in_place"}:
                self._signal_scheduler(signal.SIGSTOP)
            elif not self._modes:
                self._signal_scheduler(signal.SIGCONT)
                await self._client.post("continue_generation", torch_empty_cache=mode == "retract")

    def _signal_scheduler(self, number: signal.Signals) -> None:
        if self._process_id is None:
            return
        with suppress(FileNotFoundError, ProcessLookupError):  # Its supervisor reports a server's death.
            for listing in Path(f"/proc/{self._process_id}/task").glob("*/children"):
                for child in listing.read_text().split():
                    if Path(f"/proc/{child}/comm").read_text().startswith("sglang::sched"):
                        os.kill(int(child), number)
