"""Wires a run together, from a config to a trained model."""

import resource
import signal
from collections.abc import Sequence
from pathlib import Path

import structlog
import trio

from engine.config import Config
from engine.config_file import suggest
from engine.errors import AzrError, Interrupted
from engine.messages import Completion, Request
from engine.monitor.logs import logging_to
from engine.monitor.progress import Progress
from engine.monitor.summary import summarize
from engine.monitor.terminal import Terminal
from engine.runtime.children import Children
from engine.runtime.launch import open_sampler, start_learner
from engine.runtime.model_folder import check_context, fetch
from engine.runtime.placement import Seat, place, visible_gpus
from engine.runtime.schedule import Schedule
from engine.selfplay.batches import Outcome
from engine.selfplay.episode import Game
from engine.selfplay.judge import Judge
from engine.selfplay.kinds import KINDS
from engine.selfplay.seeding import seed_buffers
from engine.selfplay.task_file import Line, read_tasks
from engine.store.run_dir import RunDir
from engine.tokenizer import Tokenizer
from sandbox import PURE_MODULES, open_sandbox, usable_cores

log = structlog.get_logger()


class Run:
    """Checks all that it can on being made, so that a mistake leaves no run directory behind."""

    def __init__(self, config: Config, path: Path) -> None:
        for name in config.selfplay.kinds:
            if name not in KINDS:
                raise AzrError(f"Bad value {name!r} in selfplay.kinds.{suggest(name, list(KINDS))}")
            sources = KINDS[name].builds_on
            if sources and not config.selfplay.seed_file and set(sources).isdisjoint(config.selfplay.kinds):
                raise AzrError(
                    f"{name} takes its programs from {' or '.join(sources)}. "
                    "Add one of them to selfplay.kinds, or set selfplay.seed_file."
                )
        seed_file = config.selfplay.seed_file
        self._seeds: Sequence[Line] = list(read_tasks(Path(seed_file).expanduser())) if seed_file else ()
        self._config, self._path = config, path
        self._seats: tuple[list[Seat], list[Seat]] = place(config, visible_gpus(), usable_cores())
        self._model = fetch(config.model)
        check_context(self._model, config.selfplay.longest)
        self._tokenizer = Tokenizer(self._model, config.selfplay.chat)
        self._progress = Progress(config.steps)

    def train(self) -> None:
        # Each open request to a server holds a descriptor, and there may be thousands.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        with (
            RunDir(self._path, self._config, self._model) as directory,
            Terminal(self._progress) as terminal,
            logging_to(directory.logs / "engine.jsonl", terminal),
        ):
            log.info(
                "run started", directory=str(self._path), model=self._config.model, chat=self._tokenizer.chat
            )
            trio.run(self._supervise, directory)
            log.info("run finished", model=str(self._path / "model"))

    async def _supervise(self, directory: RunDir) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:

            async def watch_signals() -> None:
                number = await anext(signals)
                raise Interrupted(
                    number, f"after {self._progress.steps_done} steps. The run is in {self._path}"
                )

            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch_signals)
                nursery.start_soon(self._progress.watch, self._config.stall_seconds)
                await self._play(directory, Children(nursery, directory.logs))
                nursery.cancel_scope.cancel()

    async def _play(self, directory: RunDir, children: Children) -> None:
        config, progress = self._config, self._progress
        sampler_seats, learner_seats = self._seats

        async def sample(request: Request) -> list[Completion]:
            completions = await sampler.sample(request)
            progress.tokens += sum(len(completion.tokens) for completion in completions)
            return completions

        async def record(outcome: Outcome) -> None:
            summary = summarize(outcome)
            await trio.to_thread.run_sync(directory.record, outcome, summary)
            progress.steps_done += 1
            log.info("step", **summary)

        learner = await start_learner(children, config, self._model, directory.scratch, learner_seats)
        async with (
            open_sandbox(config.sandbox) as box,
            open_sampler(children, config, self._model, directory.scratch, sampler_seats) as sampler,
        ):
            log.info("sandbox ready", layers=" ".join(box.layers))
            # A server may hold any weights, so even version 0 comes from the learner.
            weights, _ = await learner.receive()
            await sampler.load(weights)
            await trio.to_thread.run_sync(directory.keep, weights)

            progress.stage = "seeding"
            modules = (*PURE_MODULES, *config.sandbox.extra_modules)
            game = Game(config.selfplay, Judge(box), self._tokenizer, sample, modules)
            buffers = await seed_buffers(game, config.seed, self._seeds)
            await trio.to_thread.run_sync(directory.record_seeds, buffers)

            progress.stage = "training"
            await Schedule(config, game, buffers, sampler, learner, record, progress).run()
