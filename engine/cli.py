"""The `azr` command, on top of the package `azr`.

Only the process's own business is here: signals, the garbage collector, printing and the exit status.
"""

import gc
import json
import os
import signal
import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal, NoReturn
lazy from importlib import metadata

from cyclopts import App, Parameter, validators
lazy import msgspec

import azr
from engine.errors import AzrError, Interrupted, first
lazy from engine import config_file
lazy from engine.monitor.lines import printable, record_text, score_line
lazy from engine.monitor.stack import write_stack
lazy from engine.planning.text import describe

app = App(
    name="azr",
    help="Absolute Zero self-play: one model proposes Python tasks and solves them.",
    version=lambda: metadata.version("azr"),
    suppress_keyboard_interrupt=False,
)

Overrides = Annotated[
    tuple[str, ...], Parameter(name="--set", negative=(), json_list=False, show_default=False)
]
AsJson = Annotated[bool, Parameter(name="--json", negative=())]
Count = Annotated[int | None, Parameter(validator=validators.Number(gte=1))]


@app.command
def train(
    config: str,
    /,
    *,
    run_dir: Path | None = None,
    start_from: Annotated[Path | None, Parameter(name="--from")] = None,
    overrides: Overrides = (),
    accept_changes: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Train a model by self-play. The same command resumes a run that was stopped.

    Args:
        config: A TOML file, a preset's name, or a run to resume from its own config.
        run_dir: Where the run is kept. By default, runs/ and the config's name.
        start_from: Another run, whose weights and buffers a new one starts from.
        overrides: KEY=VALUE, such as selfplay.batch_size=16. May be repeated.
        accept_changes: Resume although your plug-ins, templates or seed files have changed, and record that.
    """
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, _interrupt)
    run_training = azr.train  # loaded now, so that its modules are frozen too
    tune_garbage_collector()
    run_training(
        config, run_dir, overrides, start_from=start_from, accept_changes=accept_changes, verbose=True
    )


@app.command
def prompts(config: str, /, *, overrides: Overrides = (), as_json: AsJson = False) -> None:
    """Print each prompt exactly as the model gets it.

    Args:
        config: A TOML file, a preset's name, or a run.
        overrides: KEY=VALUE. May be repeated.
        as_json: Print a line of JSON for each.
    """
    for prompt in azr.prompts(config, overrides):
        if as_json:
            _print_json(prompt)
        else:
            print(f"--- {prompt.kind}/{prompt.role}, {prompt.tokens} tokens ---")
            print(printable(prompt.text), end="\n\n")


@app.command
def init(preset: str = "quickstart", /) -> None:
    """Print a commented config.

    Args:
        preset: quickstart, paper, paper-3b, paper-14b or official. `patterns` prints the oversight patterns.
    """
    print(config_file.render_preset(preset), end="")


@app.command
def doctor(config: str, /, *, run_dir: Path | None = None, overrides: Overrides = ()) -> None:
    """Try the sandbox, samplers, GPUs, disk and one weight sync, before hours are spent.

    Args:
        config: A TOML file, a preset's name, or a run.
        run_dir: Where the run would be kept.
        overrides: KEY=VALUE. May be repeated.
    """

    def show(part: str, finding: str) -> None:
        print(f"ok  {part:<9} {finding}", flush=True)

    azr.doctor(config, run_dir, overrides, on_pass=show)


@app.command
def plan(
    config: str,
    /,
    *,
    gpus: Count = None,
    card: str | None = None,
    memory: Annotated[float | None, Parameter(validator=validators.Number(gt=0, lt=1e6))] = None,
    like: Path | None = None,
    rates: Path | None = None,
    overrides: Overrides = (),
    as_json: AsJson = False,
) -> None:
    """Predict step time, useful work and memory on a virtual clock, and pick how to share the GPUs.

    Args:
        config: A TOML file, a preset's name, or a run.
        gpus: How many GPUs to plan for. By default those visible, or else 8.
        card: A common card, such as H100, A100, L4 or 4090. By default the visible one, or else H100.
        memory: The gigabytes of each GPU, for any other card.
        like: A past run of the same model on the same hardware, to take lengths and rates from.
        rates: The output of `python -m bench learner-gpu --json`, to take the learner's rate from.
        overrides: KEY=VALUE. May be repeated.
        as_json: Print the figures as JSON.
    """
    tune_garbage_collector()
    made = azr.plan(config, overrides, gpus=gpus, card=card, memory=memory, like=like, rates=rates)
    if as_json:
        _print_json(made)
    else:
        print(describe(made))


@app.command
def check(file: Path, /, *, overrides: Overrides = ()) -> None:
    """Validate tasks and grade answers, with no model. Prints a line of JSON for each.

    Args:
        file: JSON Lines of kind, program, input (induction: inputs) and, optionally, answer. A whole
            `proposal` may stand for the task, and a whole `response` for the answer.
        overrides: KEY=VALUE, such as sandbox.cpu_seconds=10. May be repeated.
    """
    azr.check(file, overrides, on_result=lambda result: _print_json(result.as_json()))


@app.command(name="eval")
def evaluate(
    model: str | None = None,
    /,
    *,
    suite: Annotated[tuple[str, ...], Parameter(negative=(), json_list=False)],
    answers: Path | None = None,
    baseline: str | None = None,
    samples: Count = None,
    limit: Count = None,
    out: Path = Path("evals"),
    overrides: Overrides = (),
    as_json: AsJson = False,
) -> None:
    """Score a model, a run or ready answers on the paper's benchmarks, or on your own tasks.

    Args:
        model: A Hugging Face id, a model or adapter folder, or a run's directory.
        suite: A benchmark's NAME, or NAME=FILE to read it from a file; held-out, which comes with azr; or
            tasks=FILE for your own. May be repeated.
        answers: JSON Lines of id and answer or response, to score in place of a model's.
        baseline: Another model or run to compare with.
        samples: Answers to each problem, for pass@k. By default one, greedy.
        limit: Score only the first problems of each suite.
        out: Where answers are saved. The same command resumes from them.
        overrides: KEY=VALUE, such as sampler.backend=sglang. May be repeated.
        as_json: Print a line of JSON for each suite.
    """

    def show_folder(name: str, folder: Path) -> None:
        print(f"Answers of {name} are kept in {folder}", file=sys.stderr)

    scores = azr.evaluate(
        model,
        suite,
        overrides,
        baseline=baseline,
        answers=answers,
        samples=samples,
        limit=limit,
        out=out,
        on_folder=show_folder,
    )
    for score in scores:
        if as_json:
            _print_json(score.as_json())
        else:
            print(score_line(score))


@app.command
def inspect(
    run: Path,
    what: Literal["steps", "tasks", "rollouts", "flags"] = "steps",
    /,
    *,
    step: str | None = None,
    kind: str | None = None,
    role: Literal["propose", "solve"] | None = None,
    verdict: str | None = None,
    category: str | None = None,
    contains: str | None = None,
    limit: Count = None,
    as_json: AsJson = False,
) -> None:
    """Look into a run, live or finished.

    Args:
        run: The run's directory.
        what: What to list.
        step: Only this step, or a range such as 10:20 or 400:. Seeding is step -1.
        kind: Only this kind of task.
        role: Only this role.
        verdict: Only rollouts that are correct, wrong, malformed, valid, or rejected for this reason.
        category: Only flags of this category.
        contains: Only programs or responses that hold this text.
        limit: Stop after this many.
        as_json: Print every field, as a line of JSON for each.
    """
    records = azr.open_run(run).stream(
        what, step=step, kind=kind, role=role, verdict=verdict, category=category, contains=contains
    )
    for record in islice(records, limit):
        if as_json:
            _print_json(record)
        else:
            print(record_text(record))


@app.command
def report(run: Path, /, *others: Path, out: Path | None = None) -> None:
    """Write one HTML page about a run.

    Args:
        run: The run's directory.
        others: More runs, to lay over it.
        out: The page. By default, report.html in the first run's directory.
    """
    print(azr.report(run, *others, out=out))


@app.command
def export(
    run: Path,
    folder: Path,
    /,
    *,
    step: int | None = None,
    dtype: Literal["bfloat16", "float32"] | None = None,
    adapter: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Write a checkpoint as a Hugging Face model folder.

    Args:
        run: The run's directory.
        folder: A new or empty folder.
        step: The checkpoint. By default, the latest.
        dtype: By default the run's precision, or float32 for merged adapters, which bfloat16 would blunt.
        adapter: Write a LoRA run's adapters in PEFT's format, and do not merge them into their base.
    """
    exported = azr.export(run, folder, step=step, dtype=dtype, adapter=adapter)
    print(f"{folder} holds the model after {exported} steps.")


@app.command
def monitoring(
    folder: Path, /, *, port: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=65535))] = 9477
) -> None:
    """Write out Prometheus's config, alert rules, the Grafana dashboard and a compose file for both.

    Args:
        folder: A new or empty folder.
        port: The run's metrics.port.
    """
    write_stack(folder, port)
    print(f"Run `docker compose up -d` in {folder}, and open http://127.0.0.1:3000")


def tune_garbage_collector() -> None:
    """Makes full collections rare. With thousands of open samples one stalls the loop, and frees little."""
    gc.freeze()
    gc.set_threshold(20_000, 2, 200)


def _interrupt(number: int, _frame: object) -> NoReturn:
    raise KeyboardInterrupt(signal.Signals(number).name)


def _print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value)))


def main() -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(result_action="return_value")
        sys.stdout.flush()
    except KeyboardInterrupt as interruption:
        name = str(interruption) or signal.SIGINT.name
        cause = interruption.__cause__
        message = str(cause) if isinstance(cause, Interrupted) else f"Stopped by {name} before finishing."
        _fail(message, 128 + signal.Signals[name])
    except Exception as failure:
        _report(first(failure))


def _report(error: BaseException) -> NoReturn:
    if isinstance(error, BrokenPipeError):  # as after `| head`
        os._exit(128 + signal.SIGPIPE)
    if isinstance(error, AzrError):
        _fail(str(error), error.status)
    if isinstance(error, azr.SandboxError | OSError):
        _fail(str(error), 1)
    _fail(f"Unexpected {type(error).__name__}: {error}", 1)


def _fail(message: str, status: int) -> NoReturn:
    """Ends the command with one line, in which no control character is left."""
    line = "".join(c if c.isprintable() else " " for c in message)
    for stream, text in ((sys.stdout, ""), (sys.stderr, f"azr: {line}\n")):
        try:
            print(text, end="", file=stream, flush=True)
        except OSError:  # Its reader has gone, and Python would complain of that as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)
