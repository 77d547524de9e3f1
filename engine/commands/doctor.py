"""`azr doctor`: starts every part that a run would, and puts one version through them."""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import structlog
import trio
from msgspec.structs import replace

from engine.config import Config
from engine.learning.client import open_learner
from engine.messages import Batch, LearnerSetup, Request, Sample
from engine.monitor.endpoint import serve_metrics
from engine.monitor.metrics import Metrics
from engine.node.restarts import Restarts
from engine.node.snapshots import open_snapshots
from engine.runtime.setup import Preflight
from engine.sampling.agreement import require_agreement
from engine.sampling.launch import Samplers
from engine.store.run_dir import check_room
from engine.support.activity import Activity
from engine.support.concurrency import background
from sandbox import open_sandbox

Say = Callable[[str, str], None]


def examine(config: Config, run: Path, say: Say) -> None:
    """Reports each check as it passes, and raises at the first that fails. Only then do its logs stay."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    given = Preflight(config)
    say("model", f"{given.shape.parameters / 1e6:,.0f}M parameters in {given.model}")
    samplers = len(config.sampler.urls or given.placement.samplers)
    say(
        "hardware",
        f"{', '.join(gpu.name for gpu in given.gpus) or 'CPU'}; {given.ranks} ranks, {samplers} samplers, "
        f"{given.config.dtype}",
    )
    say(
        "disk",
        f"{given.disk_bytes / 1e9:.3g} GB needed, room for {check_room(run, given.disk_bytes) / 1e9:.3g}",
    )
    activity = Activity(1)
    with serve_metrics(config.metrics, Metrics(config, [], [], activity, {}, []), {}) as url:
        say("metrics", url)
    # On the run's file system, which a server must be able to read.
    parent = next(folder for folder in run.resolve().parents if folder.is_dir())
    folder = Path(tempfile.mkdtemp(prefix="azr-doctor-", dir=parent))
    folder.chmod(0o755)
    try:
        with open_snapshots(folder, given.in_memory) as snapshots:
            trio.run(_try_parts, given, folder, snapshots, activity, say)
    finally:
        for version in folder.glob("version-*"):
            shutil.rmtree(version)
    shutil.rmtree(folder)


async def _try_parts(given: Preflight, logs: Path, snapshots: Path, activity: Activity, say: Say) -> None:
    config = replace(
        given.config, steps=2, checkpoint=replace(given.config.checkpoint, every=2)
    )  # none is due
    async with open_sandbox(config.sandbox) as box:
        say("sandbox", " ".join(box.layers))
    setup = LearnerSetup(
        config, str(given.model), str(snapshots), str(logs), given.check_tokens, memory=given.rank_memory
    )
    async with (
        background(lambda: activity.watch(config.stall_seconds)),
        Samplers(
            config, given.model, given.placement, logs, snapshots, activity, Restarts(0)
        ).open() as sampler,
        open_learner(setup, given.placement.learner, logs, activity.busy["learner"]) as learner,
    ):
        first = await learner.versions.receive()
        require_agreement(config, 0, await sampler.load(first.weights))
        prompt = await given.tokenizer.encode("def f(x):")
        request = Request(prompt=prompt, n=8, max_tokens=16, temperature=config.selfplay.temperature)
        samples = [Sample(prompt, s.tokens, s.logprobs, 1.0, 1.0) for s in await sampler.sample(request)]
        say(
            "samplers",
            f"{config.sampler.backend} made {sum(len(sample.tokens) for sample in samples)} tokens",
        )
        await learner.send(Batch("doctor", samples, last=True))
        published = await learner.versions.receive()
        mismatch = published.update.stats["doctor"].mismatch
        require_agreement(config, 0, mismatch)
        say("learner", f"one step; its logprobs are within {mismatch:.2g} of the sampler's")
        start = time.perf_counter()
        require_agreement(config, 1, await sampler.load(published.weights))
        say("sync", f"{time.perf_counter() - start:.2f} s by {config.sampler.sync}")
