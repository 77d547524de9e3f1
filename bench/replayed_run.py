"""The real engine, sandbox and run directory, between the replaying server and an instant learner."""

import math
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import msgspec
import trio

import azr
from bench.timing import SMALL_MODEL, resident_gb
from engine import config_file
from engine.cli import tune_garbage_collector
from engine.messages import Batch, BatchStats, LearnerSetup, Published, Saved, Update, Weights
from engine.model.folder import fetch
from engine.monitor.metrics import Metrics
from engine.runtime.setup import set_up
from engine.support.concurrency import background

_TICK_SECONDS = 0.005
_LONG_RUN_STEPS = 100  # A long run is watched for its memory, which a list of stalls would add to.
_SETTINGS = {
    "device": "cpu",
    "metrics.port": 0,
    "selfplay.chat": False,  # as for the paper's base model
    "selfplay.max_prompt_tokens": 4096,
    "selfplay.max_response_tokens": 4096,
    "selfplay.seed_batches": 1,
}


class Mark(NamedTuple):
    """The process's clocks and memory, as a step's last batch leaves."""

    seconds: float
    cpu_seconds: float
    resident_gb: float


@dataclass(kw_only=True)
class ReplayedRun:
    """A finished run, and what it cost. Its times leave out the reading of the config and the tokenizer."""

    path: Path
    metrics: Metrics
    seconds: float
    cpu_seconds: float
    marks: list[Mark]  # one for each step
    stalls: list[float]  # how many seconds late the event loop was, on each of its ticks


class InstantLearner:
    """Stands in for a `LearnerClient`. It publishes an empty version as soon as it has a step's batches."""

    def __init__(self, setup: LearnerSetup, marks: list[Mark]) -> None:
        self._setup = setup
        self._marks = marks
        self._version = 0
        self._stats: dict[str, BatchStats] = {}
        self._published, self.versions = trio.open_memory_channel[Published](math.inf)
        self._saved, self.saves = trio.open_memory_channel[Saved](math.inf)
        self._publish()

    async def send(self, batch: Batch) -> None:
        msgspec.msgpack.encode(batch)  # The engine pays for this with a real learner too.
        self._stats[batch.name] = BatchStats(loss=0, entropy=0, clipped=0, mismatch=0, kl=0)
        if not batch.last:
            return
        mark = Mark(seconds=time.perf_counter(), cpu_seconds=time.process_time(), resident_gb=resident_gb())
        self._marks.append(mark)
        self._version += 1
        self._publish()
        if self._version == self._setup.config.steps:
            self._finish()

    async def stop(self) -> None:
        raise KeyboardInterrupt  # There is nothing to checkpoint.

    def _publish(self) -> None:
        folder = tempfile.mkdtemp(prefix="version-", dir=self._setup.snapshots)
        weights = Weights(self._version, folder, fingerprints={})
        update = Update(stats=self._stats.copy(), grad_norm=1.0, tokens=1, flops=1.0, busy_seconds=1.0)
        self._published.send_nowait(Published(weights, update))

    def _finish(self) -> None:
        """Reports an empty checkpoint, without which the run would not count as finished."""
        folder = Path(self._setup.checkpoints) / "partial"
        folder.mkdir()
        (folder / "model.safetensors").touch()
        self._saved.send_nowait(Saved(self._version, str(folder), error=None))
        self._saved.close()
        self._published.close()


@contextmanager
def replayed(overrides: dict[str, object], *, mean_tokens: int) -> Iterator[ReplayedRun]:
    """Trains the paper's config on replayed responses. The run's directory lasts until the block ends."""
    model = fetch(SMALL_MODEL)
    with tempfile.TemporaryDirectory() as folder:
        with _replaying_server(model, mean_tokens) as url:
            run = _train(Path(folder), {"model": str(model), "sampler.urls": [url]} | _SETTINGS | overrides)
        yield run


@contextmanager
def _replaying_server(model: Path, mean_tokens: int) -> Iterator[str]:
    """Starts `bench.replay`, and yields its URL."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each open request has a socket.
    command = [sys.executable, "-m", "bench.replay", str(model), str(mean_tokens)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            port = int(server.stdout.readline())
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _train(path: Path, overrides: dict[str, object]) -> ReplayedRun:
    marks: list[Mark] = []
    stalls: list[float] = []
    made_metrics: list[Metrics] = []
    setup = set_up(config_file.load("paper", overrides))  # now, so that it is not timed

    def make_metrics(*arguments: Any, **options: Any) -> Metrics:
        metrics = Metrics(*arguments, **options)
        made_metrics.append(metrics)
        return metrics

    async def watch_for_stalls() -> None:
        while True:
            due = trio.current_time() + _TICK_SECONDS
            await trio.sleep_until(due)
            if marks and setup.config.steps < _LONG_RUN_STEPS:
                stalls.append(trio.current_time() - due)

    @asynccontextmanager
    async def open_learner(learner_setup: LearnerSetup, *_: object) -> AsyncIterator[InstantLearner]:
        async with background(watch_for_stalls):
            yield InstantLearner(learner_setup, marks)

    with (
        patch("engine.commands.train.set_up", return_value=setup),
        patch("engine.commands.train.Metrics", make_metrics),
        patch("engine.runtime.training.open_learner", open_learner),
    ):
        tune_garbage_collector()
        cpu_start = time.process_time()
        start = time.perf_counter()
        trained = azr.train("paper", path, overrides, verbose=True)
        cpu_seconds = time.process_time() - cpu_start
        seconds = time.perf_counter() - start
    if not trained.steps()[-1].valid_rate:
        raise SystemExit("No replayed proposal was valid: bench/replay.py no longer recognises the prompts.")
    [metrics] = made_metrics
    return ReplayedRun(
        path=path, metrics=metrics, seconds=seconds, cpu_seconds=cpu_seconds, marks=marks, stalls=stalls
    )
