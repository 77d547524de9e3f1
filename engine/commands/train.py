"""`azr train`: opens all that a run needs outside its event loop, and runs it."""

import threading
from pathlib import Path

import trio

from engine.commands.configs import ConfigSource, choose_run_dir, load_config
from engine.commands.start_from import check_start, copy_start, refuse_lost_origin, with_model_of, with_start
from engine.config_file import Overrides
from engine.errors import Interrupted
from engine.monitor.live import open_monitor
from engine.monitor.metrics import Metrics
from engine.node.restarts import Restarts
from engine.node.snapshots import open_snapshots
from engine.runtime.recorder import Recorder
from engine.runtime.setup import RunSetup, set_up
from engine.runtime.stopping import Stopping
from engine.runtime.training import Training, is_finished
from engine.selfplay.user_code import locating_user_errors
from engine.store.run import Run, RunLike, open_run
from engine.store.run_dir import RunDir, lock_run
from engine.support import log
from engine.support.activity import Activity
from engine.support.concurrency import background
from engine.support.threads import POLL_SECONDS, run_in_thread


def train(
    config: ConfigSource,
    run_dir: RunLike | None = None,
    overrides: Overrides = (),
    *,
    start_from: RunLike | None = None,
    verbose: bool = False,
    stop: threading.Event | None = None,
) -> Run:
    """Trains a model by self-play, or resumes the run in `run_dir`, and returns the run.

    Args:
        config: A preset's name, a TOML file, or a run, which then resumes from its own config.
        run_dir: Where the run is kept. By default, runs/ and the config's name.
        overrides: Settings by dotted key, such as {"selfplay.batch_size": 16}.
        start_from: Another run, whose weights and buffers a new one starts from.
        verbose: Print the run's progress.
        stop: Once this is set, from any thread, the run checkpoints and the call returns.

    Ctrl-C checkpoints too, and is then raised.
    """
    path = choose_run_dir(config, run_dir)
    asked = load_config(config, overrides)
    source = open_run(start_from) if start_from is not None else None
    if source:
        asked = with_model_of(source, asked, overrides)
    else:
        refuse_lost_origin(config, path)
    with locating_user_errors():
        setup = set_up(asked)
        if source:
            check_start(source, setup.config)
        with lock_run(path, setup.config) as directory:
            if source:
                copy_start(source, setup, directory)
            if is_finished(setup, directory):
                directory.checkpoints.tidy()
                if verbose:
                    print(f"{path} has finished {directory.version} steps. To go on, raise steps.")
            else:
                setup = with_start(setup, directory)
                directory.prepare(setup.model.folder, setup.node.disk_bytes, asked)
                _run(setup, directory, path, verbose, stop)
    return open_run(path)


def _run(setup: RunSetup, directory: RunDir, path: Path, verbose: bool, stop: threading.Event | None) -> None:
    """Trains in a prepared directory. `path` is that directory as the user named it."""
    config = setup.config
    activity = Activity()
    stopping = Stopping(path)
    metrics = Metrics(
        directory.path.name,
        config,
        activity,
        kinds=list(setup.rules.kinds),
        categories=setup.rules.screen.categories,
        gpus=setup.node.gpus,
    )
    with (
        open_snapshots(directory.scratch, setup.node.snapshots_in_memory) as snapshots,
        open_monitor(
            config, directory.path, metrics, first_step=directory.version, verbose=verbose
        ) as monitor,
    ):
        log.info(
            "run started",
            directory=str(path),
            model=config.model,
            precision=config.dtype,
            placement=config.placement,
            sampler=config.sampler.backend,
            metrics=monitor.url,
        )
        log.debug(
            "settled",
            chat=setup.model.tokenizer.chat,
            placement=repr(setup.node.placement),
            memory=repr(setup.node.memory),
        )
        if finding := setup.node.findings.get("sglang"):
            log.warning("the built-in sampler is far slower on GPUs", sglang=finding)
        if origin := Run(directory.path).origin:
            log.info("started from", run=origin.run, steps=origin.steps)
        if directory.changes:
            log.info("settings changed", **directory.changes)
        training = Training(
            setup=setup,
            directory=directory,
            snapshots=snapshots,
            activity=activity,
            restarts=Restarts(config.max_restarts, activity),
            stopping=stopping,
            recorder=Recorder(setup, directory, activity, monitor, stopping),
        )

        async def heed_stop() -> None:
            while stop and not stopping.event.is_set():
                if stop.is_set():
                    stopping.request("its caller")
                await trio.sleep(POLL_SECONDS)

        async def run_until_stopped() -> None:
            async with background(heed_stop):
                await training.run()

        try:
            run_in_thread(run_until_stopped, on_interrupt=stopping.interrupt)
        except Interrupted as interruption:
            if not (stop and stop.is_set()):
                raise
            log.info("run stopped", cause=str(interruption))
        else:
            log.info("run finished", model=str(path / "model"))
