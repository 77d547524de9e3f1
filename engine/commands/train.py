"""`azr train`: opens all that a run needs outside its event loop, and runs it."""

import signal
import threading
from pathlib import Path
from typing import NamedTuple

import trio

from engine.commands.configs import ConfigSource, choose_run_dir, load_config
from engine.commands.run_model import renew_model
from engine.commands.start_from import check_start, copy_start, refuse_lost_origin, with_model_of, with_start
from engine.config_file import Overrides, check_new_run
from engine.errors import Interrupted
from engine.monitor.live import Monitor, open_monitor
from engine.monitor.metrics import Metrics
from engine.node.restarts import Restarts
from engine.node.snapshots import open_snapshots
from engine.planning.choice import cost_of_builtin
from engine.runtime.inputs import gather_inputs
from engine.runtime.recorder import Recorder
from engine.runtime.setup import RunSetup, set_up
from engine.runtime.stopping import Stopping
from engine.runtime.training import Training, is_finished
from engine.selfplay.user_code import locating_user_errors
from engine.store.checkpoints import Checkpoints
from engine.store.run import Run, RunLike, open_run
from engine.store.run_dir import RunDir, lock_run
from engine.support import log
from engine.support.activity import Activity
from engine.support.concurrency import background
from engine.support.threads import POLL_SECONDS, run_in_thread


class _Opening(NamedTuple):
    """What was found as the run's directory was opened."""

    path: Path  # as the user named it
    changes: dict[str, object]  # of settings and files, since the last start
    damaged: list[Path]  # checkpoints that were set aside


def train(
    config: ConfigSource,
    run_dir: RunLike | None = None,
    overrides: Overrides = (),
    *,
    start_from: RunLike | None = None,
    accept_changes: bool = False,
    verbose: bool = False,
    stop: threading.Event | None = None,
) -> Run:
    """Trains a model by self-play, or resumes the run in `run_dir`, and returns the run.

    Args:
        config: A preset's name, a TOML file, or a run, which then resumes from its own config.
        run_dir: Where the run is kept. By default, runs/ and the config's name.
        overrides: Settings by dotted key, such as {"selfplay.batch_size": 16}.
        start_from: Another run, whose weights and buffers a new one starts from.
        accept_changes: Resume although your plug-ins, templates or seed files have changed, and record that.
        verbose: Print the run's progress.
        stop: Once this is set, from any thread, the run checkpoints and the call returns.

    Ctrl-C and errors checkpoint too, and are then raised.
    """
    path = choose_run_dir(config, run_dir)
    asked = load_config(config, overrides)
    source = open_run(start_from) if start_from is not None else None
    if source:
        asked = with_model_of(source, asked, overrides)
    else:
        refuse_lost_origin(config, path)
    if not Checkpoints(path).versions():
        check_new_run(asked)
    with locating_user_errors():
        setup = set_up(asked)
        inputs = gather_inputs(setup.config, setup.model.folder)
        if source:
            check_start(source, setup.config)
        with lock_run(path, setup.config) as directory:
            changes = directory.admit(inputs, accept_changes)
            if source:
                copy_start(source, setup, directory)
            damaged = _go_back_to_checkpoint(directory)
            if is_finished(setup, directory):
                if verbose:
                    print(f"{path} has finished {directory.version} steps. To go on, raise steps.")
            else:
                setup = with_start(setup, directory)
                directory.prepare(inputs, setup.node.disk_bytes, asked)
                _run(setup, directory, _Opening(path, changes, damaged), verbose, stop)
    return open_run(path)


def _go_back_to_checkpoint(directory: RunDir) -> list[Path]:
    """Brings all of the folder to its last whole checkpoint, and returns where any damaged ones were put."""
    damaged = directory.checkpoints.set_aside_damaged()
    directory.checkpoints.tidy()
    renew_model(directory)
    directory.roll_back()
    return damaged


def _run(
    setup: RunSetup, directory: RunDir, opening: _Opening, verbose: bool, stop: threading.Event | None
) -> None:
    """Trains in a prepared directory."""
    config = setup.config
    path = opening.path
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
        _announce(setup, directory, opening, monitor)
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
            """Looks out for the causes of a stop that come with no signal."""
            while not stopping.event.is_set():
                if stop and stop.is_set():
                    stopping.request("its caller")
                elif monitor.terminal.is_closed:
                    stopping.request("the closing of its output", 128 + signal.SIGPIPE)
                elif directory.has_moved:
                    stopping.advice = f"`azr train {directory.path}` resumes it."
                    stopping.request("the renaming of its folder")
                await trio.sleep(POLL_SECONDS)

        async def run_until_stopped() -> None:
            async with background(heed_stop):
                await training.run()

        try:
            run_in_thread(run_until_stopped, on_interrupt=stopping.interrupt, patience=config.stall_seconds)
        except Interrupted as interruption:
            if not (stop and stop.is_set()):
                raise
            log.info("run stopped", cause=str(interruption))
        else:
            log.info("run finished", model=str(path / "model"))


def _announce(setup: RunSetup, directory: RunDir, opening: _Opening, monitor: Monitor) -> None:
    config = setup.config
    log.info(
        "run started",
        directory=str(opening.path),
        model=config.model,
        path="packed" if setup.model.shape.packed else "plain",
        frame=_frame_name(setup),
        precision=config.dtype,
        placement=config.placement,
        sampler=config.sampler.backend,
        metrics=monitor.url,
    )
    log.debug(
        "settled",
        placement=repr(setup.node.placement),
        memory=repr(setup.node.memory),
    )
    if finding := setup.node.findings.get("sglang"):
        cost = cost_of_builtin(config, setup.node.hardware)
        log.warning("the built-in sampler is slow on GPUs", cost=cost, sglang=finding)
    if origin := Run(directory.path).origin:
        log.info("started from", run=origin.run, steps=origin.steps)
    if opening.changes:
        log.info("changed", **opening.changes)
    for folder in opening.damaged:
        log.warning("a damaged checkpoint was set aside", folder=str(folder))


def _frame_name(setup: RunSetup) -> str:
    if setup.config.selfplay.style == "compact":
        return "none"
    return "chat template" if setup.model.tokenizer.chat else "base model"
