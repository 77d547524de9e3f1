"""`azr doctor`: starts every part that a run would, and puts one version through them."""

import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from engine.commands.configs import ConfigSource, choose_run_dir, load_config
from engine.config import Config
from engine.config_file import Overrides
from engine.learning.client import LearnerClient, open_learner
from engine.messages import Batch, Request, Sample
from engine.monitor.endpoint import serve_metrics
from engine.monitor.metrics import Metrics
from engine.node.restarts import Restarts
from engine.node.snapshots import open_snapshots
from engine.runtime.fitting import Node
from engine.runtime.setup import RunSetup, set_up
from engine.sampling import Sampler
from engine.sampling.agreement import require_agreement
from engine.sampling.launch import open_sampler
from engine.store.run import RunLike
from engine.store.run_dir import check_room
from engine.support.activity import Activity
from engine.support.concurrency import background
from engine.support.threads import run_in_thread
from sandbox import open_sandbox

# Takes a part's name, and what was found of it.
Say = Callable[[str, str], object]


def doctor(
    config: ConfigSource,
    run_dir: RunLike | None = None,
    overrides: Overrides = (),
    *,
    on_pass: Say | None = None,
) -> dict[str, str]:
    """Tries each part of a run, and returns what it found by part. Raises at the first that fails.

    Args:
        config: A preset's name, a TOML file, or a run.
        run_dir: Where the run would be kept. The logs of a failure stay beside it.
        overrides: Settings by dotted key.
        on_pass: Called with each part's name and finding, as it passes.
    """
    findings = {}

    def say(part: str, finding: str) -> None:
        findings[part] = finding
        if on_pass:
            on_pass(part, finding)

    run = choose_run_dir(config, run_dir)
    setup = _with_no_checkpoint_due(set_up(load_config(config, overrides), partial(_describe_gpus, say)))
    _describe(setup, run, say)
    # On the run's file system, which a server must be able to read.
    parent = next(folder for folder in run.resolve().parents if folder.is_dir())
    folder = Path(tempfile.mkdtemp(prefix="azr-doctor-", dir=parent))
    folder.chmod(0o755)
    try:
        with open_snapshots(folder, setup.node.snapshots_in_memory) as snapshots:
            run_in_thread(partial(_start_parts, setup, folder, snapshots.folder, say))
    finally:
        for version in folder.glob("version-*"):
            shutil.rmtree(version)
    shutil.rmtree(folder)
    return findings


def _with_no_checkpoint_due(setup: RunSetup) -> RunSetup:
    checkpoint = msgspec.structs.replace(setup.config.checkpoint, every=2, minutes=1e9)
    return replace(setup, config=msgspec.structs.replace(setup.config, steps=2, checkpoint=checkpoint))


def _describe_gpus(say: Say, config: Config, node: Node) -> None:
    """The checks that come before any download."""
    for part, finding in node.findings.items():
        say(part, finding)
    if node.gpus:
        rank = sum(node.memory.rank_parts.values()) / 1e9
        sampler = sum(node.memory.sampler_parts.values()) / 1e9
        shares = f"a rank takes {rank:.1f} GB"
        if not config.sampler.urls:
            shares += f" and a sampler {sampler:.1f}"
        say("memory", f"{shares}, of {node.hardware.card.memory / 1e9:.1f} free on each GPU")


def _describe(setup: RunSetup, run: Path, say: Say) -> None:
    """The checks that start no process."""
    config = setup.config
    node = setup.node
    say("model", f"{setup.model.shape.parameters / 1e6:,.0f}M parameters in {setup.model.folder}")
    devices = ", ".join(gpu.name for gpu in node.gpus) or "CPU"
    samplers = len(config.sampler.urls or node.placement.samplers)
    layout = f"{config.placement}, {config.learner.ranks} ranks, {samplers} samplers"
    say("hardware", f"{devices}; {layout}, {config.dtype}")
    room = check_room(run, node.disk_bytes)
    say("disk", f"{node.disk_bytes / 1e9:.3g} GB needed, room for {room / 1e9:.3g}")
    with serve_metrics(config.metrics, Metrics(run.name, config, Activity())) as url:
        say("metrics", url)


async def _start_parts(setup: RunSetup, logs: Path, snapshots: Path, say: Say) -> None:
    config = setup.config
    placement = setup.node.placement
    async with open_sandbox(config.sandbox) as box:
        say("sandbox", " ".join(box.layers))
    activity = Activity()
    restarts = Restarts(0, activity)
    async with (
        background(partial(activity.watch_for_stall, config.stall_seconds)),
        open_sampler(
            config,
            setup.model.folder,
            placement,
            setup.node.memory.sampler,
            logs=logs,
            scratch=snapshots,
            activity=activity,
            restarts=restarts,
        ) as sampler,
        open_learner(
            setup.for_learner(snapshots, logs, logs), placement.learner, logs, activity.busy["learner"]
        ) as learner,
    ):
        await _take_a_step(setup, sampler, learner, say)


async def _take_a_step(setup: RunSetup, sampler: Sampler, learner: LearnerClient, say: Say) -> None:
    config = setup.config
    first = await learner.versions.receive()
    require_agreement(config, 0, await sampler.load(first.weights))
    prompt = await setup.model.tokenizer.encode("def f(x):")
    request = Request(prompt=prompt, n=8, max_tokens=16, temperature=config.selfplay.temperature)
    completions = await sampler.sample(request)
    say("samplers", f"{config.sampler.backend} made {sum(len(done.tokens) for done in completions)} tokens")

    samples = [Sample(prompt, done.tokens, done.logprobs, advantage=1.0, weight=1.0) for done in completions]
    async with sampler.paused() if config.takes_turns else nullcontext():
        await learner.send(Batch("doctor", samples, last=True))
        await learner.catch_up()
    second = await learner.versions.receive()
    mismatch = second.update.stats["doctor"].mismatch
    require_agreement(config, 0, mismatch)
    say("learner", f"one step; its logprobs are within {mismatch:.2g} of the sampler's")

    start = time.perf_counter()
    require_agreement(config, 1, await sampler.load(second.weights))
    say("sync", f"{time.perf_counter() - start:.2f} s by {config.sampler.sync}")
