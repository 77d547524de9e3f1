"""The `azr` command. Each command imports what it needs, so that the quick ones stay quick."""

import json
import os
import signal
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from engine.errors import AzrError, Interrupted

app = App(name="azr", help="Absolute Zero self-play: one model proposes Python tasks and solves them.")

Overrides = Annotated[
    tuple[str, ...], Parameter(name="--set", negative=(), json_list=False, show_default=False)
]
AsJson = Annotated[bool, Parameter(name="--json", negative=())]


@app.command
def train(config: str, /, *, run_dir: Path | None = None, overrides: Overrides = ()) -> None:
    """Train a model by self-play.

    Args:
        config: A TOML file, or a preset's name.
        run_dir: Where the run is kept. By default, a new folder under runs/.
        overrides: KEY=VALUE, such as selfplay.batch_size=16. May be repeated.
    """
    from engine import config_file
    from engine.runtime.train import Run

    path = run_dir or Path("runs") / f"{Path(config).stem}-{datetime.now():%Y%m%d-%H%M%S}"
    Run(config_file.load(config, overrides), path).train()


@app.command
def init(preset: str = "quickstart", /) -> None:
    """Print a commented config.

    Args:
        preset: quickstart, paper or official.
    """
    from engine import config_file

    print(config_file.render_preset(preset), end="")


@app.command
def check(file: Path, /, *, overrides: Overrides = ()) -> None:
    """Validate tasks and grade answers, with no model. Prints a line of JSON for each.

    Args:
        file: JSON Lines of kind, program, input (induction: inputs) and, optionally, answer.
        overrides: KEY=VALUE, such as sandbox.cpu_seconds=10. May be repeated.
    """
    import trio

    from engine import config_file
    from engine.runtime.check import check
    from engine.selfplay.task_file import read_tasks

    settings = config_file.load("paper", overrides).sandbox
    trio.run(check, list(read_tasks(file)), settings, lambda result: print(json.dumps(result)))


@app.command
def inspect(run: Path, what: Literal["steps"] = "steps", /, *, as_json: AsJson = False) -> None:
    """Look into a run, live or finished.

    Args:
        run: The run's directory.
        what: What to list.
        as_json: Print every figure, as a line of JSON for each step.
    """
    from engine.monitor.step_line import step_line
    from engine.store.database import read_steps

    for summary in read_steps(run):
        print(json.dumps(summary) if as_json else step_line(summary))


def main() -> None:
    try:
        app(result_action="return_value")
        sys.stdout.flush()
    except (Exception, BaseExceptionGroup, KeyboardInterrupt) as failure:
        error = _first(failure)
        if isinstance(error, BrokenPipeError):  # as after `| head`
            os._exit(128 + signal.SIGPIPE)
        if isinstance(error, KeyboardInterrupt):
            error = Interrupted(signal.SIGINT, "before finishing")
        from sandbox import SandboxError

        expected = isinstance(error, AzrError | SandboxError | OSError)
        message = str(error) if expected else f"Unexpected {type(error).__name__}: {error}"
        print("azr:", "".join(c if c.isprintable() else " " for c in message), file=sys.stderr)
        sys.exit(error.status if isinstance(error, AzrError) else 1)


def _first(failure: BaseException) -> BaseException:
    """Of the exceptions that tasks raised together, the one that set off the others."""
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    return failure
