"""The real engine, sandbox and run directory, between the replaying server and an instant learner."""

import math
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import trio

from bench.timing import SMALL_MODEL, status_gb
from engine import config_file
from engine.messages import Batch, BatchStats, Published, Saved, Update, Weights
from engine.model.folder import fetch
from engine.runtime.train import Run
from engine.support.concurrency import background

_TICK_SECONDS = 0.005


class Mark(NamedTuple):
    """Taken as each step's last batch leaves."""

    seconds: float
    cpu_seconds: float
    tokens: int
    resident_gb: float


class ReplayedRun(Run):
    """It is its own learner. `stalls` has how late the event loop was, on each of its ticks."""

    marks: list[Mark]
    stalls: list[float]

    @asynccontextmanager
    async def open_learner(self) -> AsyncIterator[Any]:
        self.marks = []
        self.stalls = []
        self._fits = dict[str, BatchStats]()
        self._published, self.versions = trio.open_memory_channel[Published](math.inf)
        self._saved, self.saves = trio.open_memory_channel[Saved](math.inf)
        self._publish(0)
        async with background(self._tick):
            yield self

    async def send(self, batch: Batch) -> None:
        msgspec.msgpack.encode(batch)
        self._fits[batch.name] = BatchStats(0, 0, 0, 0, 0)
        if batch.last:
            resident = status_gb("VmRSS")
            self.marks.append(Mark(time.perf_counter(), time.process_time(), self.activity.tokens, resident))
            self._publish(len(self.marks))
        if len(self.marks) == self.config.steps:
            (folder := self.directory.checkpoints.folder / "partial").mkdir()
            (folder / "model.safetensors").touch()
            self._saved.send_nowait(Saved(self.config.steps, str(folder), None))
            self._saved.close()
            self._published.close()

    async def stop(self) -> None:
        raise KeyboardInterrupt  # There is nothing to checkpoint.

    def _publish(self, version: int) -> None:
        weights = Weights(version, tempfile.mkdtemp(prefix="version-", dir=self._snapshots), {})
        self._published.send_nowait(Published(weights, Update(self._fits.copy(), 1.0, 1, 1.0, 1.0)))

    async def _tick(self) -> None:
        while True:
            due = trio.current_time() + _TICK_SECONDS
            await trio.sleep_until(due)
            if self.marks and self.config.steps < 100:  # A long run is watched for its memory instead.
                self.stalls.append(trio.current_time() - due)


@contextmanager
def replayed(mean_tokens: int, *settings: str) -> Iterator[ReplayedRun]:
    """A run of the paper's config, ready to train."""
    model = fetch(SMALL_MODEL)
    command = [sys.executable, "-m", "bench.replay", str(model), str(mean_tokens)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as run,
    ):
        try:
            assert server.stdout is not None
            fixed = (
                f"model={model} device=cpu sampler.urls=['http://127.0.0.1:{int(server.stdout.readline())}']"
            )
            fixed += (
                " selfplay.max_prompt_tokens=4096 selfplay.max_response_tokens=4096 selfplay.seed_batches=1"
            )
            yield ReplayedRun(
                config_file.load("paper", [*fixed.split(), "metrics.port=0", *settings]), Path(run)
            )
        finally:
            server.kill()
