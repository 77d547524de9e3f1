"""Wires a run together, from a config to a trained model."""

import gc
import shutil
import signal
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import structlog
import trio

from engine.config import Config
from engine.errors import Died, first
from engine.evaluation.answers import Answerer
from engine.learning.client import LearnerClient, open_learner
from engine.messages import LearnerSetup, Weights
from engine.monitor.endpoint import serve_metrics
from engine.monitor.logs import logging_to
from engine.monitor.metrics import Metrics
from engine.monitor.terminal import Terminal
from engine.monitor.trackers import open_trackers
from engine.node.restarts import Restarts
from engine.node.snapshots import open_snapshots
from engine.runtime.recorder import Recorder
from engine.runtime.setup import Preflight
from engine.runtime.stopping import Stopping
from engine.sampling import Sampler
from engine.sampling.agreement import require_agreement
from engine.sampling.launch import Samplers
from engine.schedule import Schedule
from engine.selfplay.batches import Outcome
from engine.selfplay.buffer import Buffers
from engine.selfplay.episode import Game
from engine.selfplay.judge import Judge
from engine.selfplay.seeding import seed_buffers
from engine.store.run_dir import open_run
from engine.support.activity import Activity
from engine.support.concurrency import Level, background, each, until
from sandbox import PURE_MODULES, open_sandbox

log = structlog.get_logger()


class Run:
    """Starts a run, or resumes it. A learner that dies takes the same path as a resume."""

    schedule = Schedule

    def __init__(self, config: Config, path: Path) -> None:
        self.given = given = Preflight(config)
        self.config = given.config
        self._path = path
        self.activity = Activity(config.steps)
        self.activity.busy["sandbox"].capacity = config.sandbox.slots
        self._restarts = Restarts(config.max_restarts)
        self._stopping = Stopping(self.activity, path)
        self.metrics = Metrics(
            config,
            list(given.kinds),
            given.screen.categories,
            self.activity,
            self._restarts.total,
            given.gpus,
        )
        self._served: Weights | None = None

    def train(self) -> None:
        with ExitStack() as stack:
            self.directory = directory = stack.enter_context(open_run(self._path, self.config))
            if self._finished():
                directory.checkpoints.tidy()
                print(f"{self._path} has finished {directory.version} steps. To go on, raise steps.")
                return
            url = stack.enter_context(serve_metrics(self.config.metrics, self.metrics, self.activity.servers))
            directory.prepare(self.given.model, self.given.disk_bytes, self.given.asked)
            self._snapshots = stack.enter_context(open_snapshots(directory.scratch, self.given.in_memory))
            track = stack.enter_context(open_trackers(self.config, directory.path, directory.version))
            self._recorder = Recorder(
                self.given, directory, self.activity, self.metrics, track, self._stopping.request
            )
            terminal = stack.enter_context(Terminal(self.activity))
            stack.enter_context(logging_to(directory.logs / "engine.jsonl", terminal))
            log.info(
                "run started",
                directory=str(self._path),
                model=self.config.model,
                precision=self.config.dtype,
                metrics=url,
            )
            log.debug("settled", chat=self.given.tokenizer.chat, placement=repr(self.given.placement))
            if directory.changes:
                log.info("settings changed", **directory.changes)
            # Thousands of open samples make a full collection stall the loop, and they hold few cycles.
            gc.freeze()
            gc.set_threshold(20_000, 2, 200)
            trio.run(self._supervise)
            log.info("run finished", model=str(self._path / "model"))

    def _finished(self) -> bool:
        version = self.directory.version
        steps = self.config.steps
        return version > steps or (
            version == steps and (not self.given.suites or self.directory.has_evaluation(steps))
        )

    def open_sampler(self) -> AbstractAsyncContextManager[Sampler]:
        given = self.given
        folders = (self.directory.logs, self._snapshots)
        return Samplers(
            self.config, given.model, given.placement, *folders, self.activity, self._restarts
        ).open()

    def open_learner(self) -> AbstractAsyncContextManager[LearnerClient]:
        checkpoints = self.directory.checkpoints
        version = self.directory.version
        resume = str(checkpoints.path(version)) if version else None
        folders = str(self.given.model), str(self._snapshots), str(checkpoints.folder)
        setup = LearnerSetup(
            self.config, *folders, self.given.check_tokens, version, resume, self.given.rank_memory
        )
        return open_learner(
            setup, self.given.placement.learner, self.directory.logs, self.activity.busy["learner"]
        )

    @asynccontextmanager
    async def _open_game(self) -> AsyncIterator[tuple[Game, Sampler]]:
        config = self.config
        async with open_sandbox(config.sandbox) as box, self.open_sampler() as sampler:
            log.info("sandbox ready", layers=" ".join(box.layers))
            judge = Judge(box, self.metrics.sandbox_job)
            modules = (*PURE_MODULES, *config.sandbox.extra_modules)
            sample = partial(self.activity.sample, sampler)
            game = Game(
                config.selfplay, judge, self.given.tokenizer, sample, modules, self.activity.episode_in
            )
            await each(game.check_limits, self.given.kinds.values())
            yield game, sampler

    async def _supervise(self) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            watches = (
                partial(self._stopping.watch, signals),
                partial(self.activity.watch, self.config.stall_seconds),
            )
            async with background(*watches), self._open_game() as (game, sampler):
                while not self._finished():
                    try:
                        await self._attempt(game, sampler)
                    except* Died as deaths:
                        if self._served is None or self._stopping.event.is_set():
                            raise
                        self._restarts.spend("learner", first(deaths))
                    self._stopping.check(f"with a checkpoint after {self.directory.version} steps")

    async def _attempt(self, game: Game, sampler: Sampler) -> None:
        """From the last checkpoint, until the last step or a stop."""
        config = self.config
        stop = self._stopping.event
        self.activity.stage = "starting"
        buffers = await trio.to_thread.run_sync(self.directory.roll_back, self.given.kinds)
        version = self.activity.steps_done = self.directory.version
        answerer = Answerer(config, self.given.tokenizer, self.given.shape.context, game.sample)
        recorded = Level(version)

        async def record(outcome: Outcome) -> None:
            if not stop.is_set():
                await self._now_serving(outcome.weights)
            await self._recorder.step(outcome)
            async with until(stop):
                await self._recorder.evaluate(outcome.weights.version, answerer)
            recorded.rise(outcome.weights.version)

        async def pass_on_stop() -> None:
            await stop.wait()
            await learner.stop()

        async with self.open_learner() as learner, background(pass_on_stop):
            # A server may hold any weights, so even the first version comes from the learner.
            weights = (await learner.versions.receive()).weights
            with self.activity.busy["sync"]:
                require_agreement(config, version, await sampler.load(weights))
            await self._now_serving(weights, sweep=True)
            if version:
                log.info("resumed", step=version)
            buffers = buffers or await self._seed(game)
            if not self.directory.has_evaluation(version):  # A stop may have cut it short.
                await self._recorder.evaluate(version, answerer)
            self.activity.begin(version)
            parts = game, buffers, sampler, learner, record, self.activity
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._commit_checkpoints, learner, recorded)
                await self.schedule(config, self.given.kinds, *parts, version, stop).run()

    async def _seed(self, game: Game) -> Buffers:
        self.activity.stage = "seeding"
        seeded = await seed_buffers(game, self.given.kinds, self.config.seed, self.given.seeds)
        await self._recorder.seeds(seeded)
        return Buffers(self.config, seeded.pools)

    async def _now_serving(self, weights: Weights, sweep: bool = False) -> None:
        """Only the version in service is kept. `sweep` also drops what a dead learner had published ahead."""
        stale = [Path(self._served.folder)] if self._served else []
        if sweep:
            stale = [path for path in self._snapshots.glob("version-*") if path != Path(weights.folder)]
        self._served = weights
        for path in stale:
            await trio.to_thread.run_sync(shutil.rmtree, path)

    async def _commit_checkpoints(self, learner: LearnerClient, recorded: Level) -> None:
        async for saved in learner.saves:
            await recorded.reach(saved.version)  # Its buffers are rebuilt from the database.
            await trio.to_thread.run_sync(
                self.directory.checkpoints.commit, saved, self.config.checkpoint.keep
            )
            self._restarts.renew()
            log.debug("checkpoint written", step=saved.version)
