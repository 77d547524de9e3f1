"""Wires a run's parts together on the event loop, from its last checkpoint to its last step."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial

import trio

from engine.errors import AzrError, Died, first
from engine.evaluation.answers import Answerer
from engine.learning.client import LearnerClient, open_learner
from engine.node.restarts import Restarts
from engine.node.snapshots import Snapshots
from engine.runtime.examiner import Examiner
from engine.runtime.recorder import Recorder
from engine.runtime.setup import RunSetup
from engine.runtime.stopping import Stopping
from engine.sampling import Sampler
from engine.sampling.agreement import require_agreement
from engine.sampling.launch import open_sampler
from engine.schedule import Schedule
from engine.selfplay.batches import Outcome
from engine.selfplay.buffer import Buffers
from engine.selfplay.episode import Game
from engine.selfplay.judge import CountedRunner, Judge
from engine.selfplay.prompter import Prompter
from engine.selfplay.seeding import seed_buffers
from engine.store.run_dir import RunDir
from engine.support import log
from engine.support.activity import Activity
from engine.support.concurrency import RisingValue, background, each, on_failure, until
from sandbox import open_sandbox

_LEAST_SECONDS_TO_SAVE = 120


def is_finished(setup: RunSetup, directory: RunDir) -> bool:
    """Whether the run has taken all its steps, and has been scored after the last."""
    steps = setup.config.steps
    if directory.version != steps:
        return directory.version > steps
    return not setup.rules.suites or directory.has_evaluation(steps)


@dataclass(kw_only=True)
class Training:
    """Starts a run, or resumes it. A learner that dies takes the same path as a resume."""

    setup: RunSetup
    directory: RunDir
    snapshots: Snapshots
    activity: Activity
    restarts: Restarts
    stopping: Stopping
    recorder: Recorder

    async def run(self) -> None:
        config = self.setup.config
        sampler_opening = open_sampler(
            config,
            self.setup.model.folder,
            self.setup.node.placement,
            self.setup.node.memory.sampler,
            logs=self.directory.logs,
            scratch=self.snapshots.folder,
            activity=self.activity,
            restarts=self.restarts,
        )
        async with open_sandbox(config.sandbox) as box, background(self._watch_for_stall) as nursery:
            sampler = await nursery.start(self._host, sampler_opening)
            log.info("sandbox ready", layers=" ".join(box.layers))
            prompter = Prompter.of(config, self.setup.model.tokenizer)
            await each(prompter.check_limits, self.setup.rules.kinds.values())
            judge = Judge(CountedRunner(box, self.activity))
            game = Game(
                config.selfplay,
                judge,
                prompter,
                sampler.sample,
                self.activity,
                repeats_have_fixed_reward=config.rewards.is_fixed_for_repeats,
            )
            while not is_finished(self.setup, self.directory):
                try:
                    await self._attempt(game, sampler)
                except* Died as deaths:
                    never_served = self.snapshots.in_service is None
                    if never_served or self.stopping.event.is_set():
                        raise
                    self.restarts.spend("learner", first(deaths))
                self.stopping.raise_if_requested(f"with a checkpoint after {self.directory.version} steps")

    async def _host(
        self, opening: AbstractAsyncContextManager[Sampler], task_status: trio.TaskStatus[Sampler]
    ) -> None:
        """Keeps the sampler open in a task of its own, so that its death leaves the learner time to save."""
        with on_failure(self.stopping.fail):
            async with opening as sampler:
                task_status.started(sampler)
                await trio.sleep_forever()

    async def _watch_for_stall(self) -> None:
        """Stops a stalled run with a checkpoint, unless it is the learner that is stuck."""
        patience = self.setup.config.stall_seconds
        try:
            async with until(self.stopping.event):
                await self.activity.watch_for_stall(patience)
        except* AzrError as stalls:
            if self.activity.busy["learner"].inside:
                raise
            self.stopping.fail(first(stalls))
        await self.activity.watch_for_stall(max(patience, _LEAST_SECONDS_TO_SAVE))

    async def _attempt(self, game: Game, sampler: Sampler) -> None:
        """Trains with one learner, from the last checkpoint until the last step or a stop."""
        config = self.setup.config
        model = self.setup.model
        stop = self.stopping.event
        self.stopping.training = False
        self.activity.stage = "starting"
        await trio.to_thread.run_sync(self.directory.roll_back)
        buffers = await trio.to_thread.run_sync(self.directory.read_buffers, self.setup.rules.kinds)
        version = self.directory.version
        self.activity.steps_done = version
        examiner = Examiner(
            suites=self.setup.rules.suites,
            answerer=Answerer(config, model.tokenizer, model.shape.context, sampler.sample),
            directory=self.directory,
            activity=self.activity,
            monitor=self.recorder.monitor,
        )
        recorded = RisingValue(version)

        async def record(outcome: Outcome) -> None:
            if not stop.is_set():
                await self.snapshots.now_serving(outcome.weights)
            await self.recorder.step(outcome)
            recorded.rise(outcome.weights.version)
            with on_failure(self.stopping.fail):
                async with until(stop):
                    await examiner.evaluate(outcome.weights.version)

        async with self._open_learner(version) as learner, background(partial(self._pass_on_stop, learner)):
            await self._serve_first_version(learner, sampler)
            if version:
                log.info("resumed", step=version)
            buffers = buffers or await self._seed(game)
            if not self.directory.has_evaluation(version):  # A stop may have cut it short.
                await examiner.evaluate(version)
            schedule = Schedule(
                config=config,
                kinds=self.setup.rules.kinds,
                game=game,
                scorer=self.setup.rules.scorer,
                buffers=buffers,
                sampler=sampler,
                learner=learner,
                record=record,
                first=version,
                stop=stop,
                fail=self.stopping.fail,
            )
            self.activity.begin_training(version)
            self.stopping.training = True
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._commit_checkpoints, learner, recorded)
                await schedule.run()

    def _open_learner(self, version: int) -> AbstractAsyncContextManager[LearnerClient]:
        checkpoints = self.directory.checkpoints
        resume = checkpoints.path(version) if version else None
        setup = self.setup.for_learner(
            self.snapshots.in_use, self.directory.scratch, checkpoints.folder, version, resume
        )
        devices = self.setup.node.placement.learner
        return open_learner(setup, devices, self.directory.logs, self.activity.busy["learner"])

    async def _serve_first_version(self, learner: LearnerClient, sampler: Sampler) -> None:
        """Loads the learner's first version. A server may hold any weights, so even version 0 is sent."""
        weights = (await learner.versions.receive()).weights
        require_agreement(self.setup.config, weights.version, await sampler.load(weights))
        await self.snapshots.keep_only(weights)

    async def _seed(self, game: Game) -> Buffers:
        self.activity.stage = "seeding"
        config = self.setup.config
        seeded = await seed_buffers(game, self.setup.rules.kinds, config.seed, self.setup.rules.seeds)
        await self.recorder.seeds(seeded)
        return Buffers(config, seeded.pools)

    async def _pass_on_stop(self, learner: LearnerClient) -> None:
        await self.stopping.event.wait()
        self.activity.stage = "stopping"
        await learner.stop()

    async def _commit_checkpoints(self, learner: LearnerClient, recorded: RisingValue) -> None:
        keep = self.setup.config.checkpoint.keep
        failure = None
        async for saved in learner.saves:
            await recorded.reach(saved.version)  # Its buffers are rebuilt from the database.
            try:
                await trio.to_thread.run_sync(self.directory.checkpoints.commit, saved, keep)
            except (AzrError, OSError) as error:
                failure = error
                self.stopping.fail(error)  # If its own write failed, the learner tries again as it stops.
                continue
            failure = None
            self.restarts.renew()
            log.debug("checkpoint written", step=saved.version)
        if failure:
            raise failure
