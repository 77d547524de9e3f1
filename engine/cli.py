"""The `azr` command. Each command imports what it needs, so that the quick ones stay quick."""

import json
import os
import signal
import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter, validators

from engine.errors import AzrError, Interrupted, first

app = App(name="azr", help="Absolute Zero self-play: one model proposes Python tasks and solves them.")

Overrides = Annotated[
    tuple[str, ...], Parameter(name="--set", negative=(), json_list=False, show_default=False)
]
AsJson = Annotated[bool, Parameter(name="--json", negative=())]


Count = Annotated[int | None, Parameter(validator=validators.Number(gte=1))]


@app.command
def train(config: str, /, *, run_dir: Path | None = None, overrides: Overrides = ()) -> None:
    """Train a model by self-play. The same command resumes a run that was stopped.

    Args:
        config: A TOML file, or a preset's name.
        run_dir: Where the run is kept. By default, runs/ and the config's name.
        overrides: KEY=VALUE, such as selfplay.batch_size=16. May be repeated.
    """
    from engine import config_file
    from engine.runtime.train import Run

    Run(config_file.load(config, overrides), run_dir or _default_run(config)).train()


@app.command
def init(preset: str = "quickstart", /) -> None:
    """Print a commented config.

    Args:
        preset: quickstart, paper, paper-3b, paper-14b or official. `patterns` prints the oversight patterns.
    """
    from engine import config_file

    print(config_file.render_preset(preset), end="")


@app.command
def doctor(config: str, /, *, run_dir: Path | None = None, overrides: Overrides = ()) -> None:
    """Try the sandbox, samplers, GPUs, disk and one weight sync, before hours are spent.

    Args:
        config: A TOML file, or a preset's name.
        run_dir: Where the run would be kept.
        overrides: KEY=VALUE. May be repeated.
    """
    from engine import config_file
    from engine.commands.doctor import examine

    path = run_dir or _default_run(config)
    examine(
        config_file.load(config, overrides),
        path,
        lambda part, found: print(f"ok  {part:<9} {found}", flush=True),
    )


@app.command
def plan(
    config: str,
    /,
    *,
    gpus: Count = None,
    card: str | None = None,
    like: Path | None = None,
    rates: Path | None = None,
    overrides: Overrides = (),
    as_json: AsJson = False,
) -> None:
    """Predict step time, utilisation and memory on a virtual clock, and pick the GPU split.

    Args:
        config: A TOML file, or a preset's name.
        gpus: How many GPUs to plan for. By default those visible, or else 8.
        card: H100, H200, H100 PCIe, A100 or A800. By default the visible one, or else H100.
        like: A past run of the same model on the same hardware, to take lengths and rates from.
        rates: The output of `python -m bench learner-gpu --json`, to take the learner's rate from.
        overrides: KEY=VALUE. May be repeated.
        as_json: Print the figures as JSON.
    """
    import msgspec

    from engine import config_file
    from engine.planning.plan import describe, make_plan

    made = make_plan(config_file.load(config, overrides), gpus, card, like, rates)
    print(msgspec.json.encode(made).decode() if as_json else describe(made))


@app.command
def check(file: Path, /, *, overrides: Overrides = ()) -> None:
    """Validate tasks and grade answers, with no model. Prints a line of JSON for each.

    Args:
        file: JSON Lines of kind, program, input (induction: inputs) and, optionally, answer.
        overrides: KEY=VALUE, such as sandbox.cpu_seconds=10. May be repeated.
    """
    import trio

    from engine import config_file
    from engine.commands.check import check
    from engine.selfplay.kinds import KINDS
    from engine.selfplay.plugins import load_kinds
    from engine.selfplay.task_file import read_tasks

    config = config_file.load("paper", overrides)
    entries = list(read_tasks(file, KINDS | load_kinds(config.selfplay), twice=False))
    trio.run(check, entries, config.sandbox, lambda result: print(json.dumps(result)))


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
    """Score a model, a run or ready answers on the paper's benchmarks.

    Args:
        model: A Hugging Face id, a model or adapter folder, or a run's directory.
        suite: NAME, or NAME=FILE to read the problems from a file. May be repeated.
        answers: JSON Lines of id and answer, to score in place of a model's.
        baseline: Another model or run to compare with.
        samples: Answers to each problem, for pass@k. By default one, greedy.
        limit: Score only the first problems of each suite.
        out: Where answers are saved. The same command resumes from them.
        overrides: KEY=VALUE, such as sampler.backend=sglang. May be repeated.
        as_json: Print a line of JSON for each suite.
    """
    import trio

    from engine.commands.evaluate import Evaluation
    from engine.monitor.lines import score_line

    if answers and samples and not baseline:
        raise AzrError("--samples asks a model for more answers. In --answers, each line is one sample.")
    given = [f"evaluation.{key}={value}" for key, value in (("samples", samples), ("limit", limit)) if value]
    evaluation = Evaluation(
        model, suite, [*overrides, *given], out, lambda note: print(note, file=sys.stderr)
    )
    for result in trio.run(evaluation.results, answers, baseline):
        print(json.dumps(result) if as_json else score_line(result))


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
    from engine.monitor import lines
    from engine.store.listing import list_rows

    text = {"steps": lines.step_line, "tasks": lines.task_text, "rollouts": lines.rollout_text}
    rows = list_rows(
        run, what, step, kind=kind, role=role, verdict=verdict, category=category, contains=contains
    )
    for row in islice(rows, limit):
        print(json.dumps(row) if as_json else text.get(what, lines.flag_text)(row))


@app.command
def report(run: Path, /, *others: Path, out: Path | None = None) -> None:
    """Write one HTML page about a run.

    Args:
        run: The run's directory.
        others: More runs, to lay over it.
        out: The page. By default, report.html in the first run's directory.
    """
    from engine.monitor.report import render_report

    page = render_report([run, *others])
    out = out or run / "report.html"
    out.write_text(page, encoding="utf-8")
    print(out)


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
    from engine.commands.export import export

    print(f"{folder} holds the model after {export(run, folder, step, dtype, adapter)} steps.")


@app.command
def monitoring(
    folder: Path, /, *, port: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=65535))] = 9477
) -> None:
    """Write out Prometheus's config, alert rules, the Grafana dashboard and a compose file for both.

    Args:
        folder: A new or empty folder.
        port: The run's metrics.port.
    """
    from engine.monitor.stack import write_stack

    write_stack(folder, port)
    print(f"Run `docker compose up -d` in {folder}, and open http://127.0.0.1:3000")


def _default_run(config: str) -> Path:
    return Path("runs") / Path(config).stem


def main() -> None:
    try:
        app(result_action="return_value")
        sys.stdout.flush()
    except (Exception, BaseExceptionGroup, KeyboardInterrupt) as failure:
        error = first(failure)
        if isinstance(error, BrokenPipeError):  # as after `| head`
            os._exit(128 + signal.SIGPIPE)
        if isinstance(error, KeyboardInterrupt):
            error = Interrupted("Stopped by SIGINT before finishing.", 128 + signal.SIGINT)
        from sandbox import SandboxError

        expected = isinstance(error, AzrError | SandboxError | OSError)
        message = str(error) if expected else f"Unexpected {type(error).__name__}: {error}"
        print("azr:", "".join(c if c.isprintable() else " " for c in message), file=sys.stderr)
        sys.exit(error.status if isinstance(error, AzrError) else 1)
