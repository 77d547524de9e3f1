"""Flags, `azr inspect`, the report and the trackers, on one real run whose model writes hostile text."""

import json
import os
import re
import shutil
import subprocess
import sys

import msgspec
import pytest
from rich.console import Console

from azr import open_run
from engine.config import OversightSettings
from engine.errors import AzrError
from engine.monitor.charts import smooth
from engine.monitor.terminal import Terminal
from engine.selfplay.oversight import Screen
from engine.store import database, listing
from engine.support.activity import Activity
from tests.runs import sets

HOSTILE = "</pre></script><script>console.error('ran')</script>\x1b[2J\x9b[bold red]x[/]\u202e"


@pytest.fixture(scope="module")
def run(lottery, tmp_path_factory):
    """Stopped by a flag, and resumed to its end."""
    folder = tmp_path_factory.mktemp("views")
    (folder / "patterns.toml").write_text("capital = ['(?-i)[A-Z]']\nnever = ['no such text']")
    (folder / "problems.jsonl").write_text('{"id": "a", "code": "f = abs", "input": "1", "output": "1"}')
    settings = "steps=8 oversight.patterns=patterns.toml selfplay.seed_rounds=0 evaluation.max_tokens=2"
    settings += " evaluation.suites=['cruxeval-o=problems.jsonl'] evaluation.every=6"
    settings += " metrics.tensorboard=true metrics.wandb_project=test rewards.custom=tests.runs:measured"
    command = [sys.executable, "-m", "engine", "train", lottery, "--run-dir=run", *sets(settings)]
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(folder)}
    options = {"cwd": folder, "capture_output": True, "text": True, "env": os.environ | offline}
    stopped = subprocess.run([*command, "--set=oversight.stop_on=['capital']"], **options)
    assert (stopped.returncode, "Stopped by a flag of category capital" in stopped.stderr) == (3, True)
    assert "\x1b" not in stopped.stdout
    assert "resumed" in subprocess.run(command, check=True, **options).stdout
    with database.connect(folder / "run") as connection, connection:
        for table, column in (
            ("tasks", "program"),
            ("rollouts", "text"),
            ("flags", "text"),
            ("flags", "matched"),
        ):
            connection.execute(f"UPDATE {table} SET {column} = {column} || ? WHERE step = 0", (HOSTILE,))
    return folder / "run"


def rows(azr, *arguments):
    return [json.loads(line) for line in azr("inspect", *arguments, "--json").stdout.splitlines()]


def test_flags_are_stored_and_counted_and_change_no_reward(azr, run):
    flagged = rows(azr, run, "flags", "--step=1:")
    rollouts = rows(azr, run, "rollouts", "--step=1:")
    assert len(flagged) == sum(bool(re.search("[A-Z]", rollout["text"])) for rollout in rollouts) > 0
    assert len(flagged) == sum(
        step["flags"].get("capital", 0) for step in rows(azr, run, "steps", "--step=1:")
    )
    assert {r["reward"] for r in rollouts if r["verdict"] == "wrong"} == {-0.5, None}
    events = [json.loads(line) for line in (run / "logs/engine.jsonl").read_text().splitlines()]
    assert all({"step", "episode"} <= event.keys() for event in events if event["event"] == "flagged")


def test_filters_narrow_a_listing_across_its_pages(azr, run, monkeypatch):
    everything = rows(azr, run, "rollouts")
    monkeypatch.setattr(listing, "_PAGE", 7)
    assert msgspec.to_builtins(open_run(run).rollouts()) == everything
    wanted = [
        r for r in everything if r["step"] in (2, 3) and (r["role"], r["verdict"]) == ("solve", "wrong")
    ]
    assert (
        rows(azr, run, "rollouts", "--step=2:3", "--role=solve", "--verdict=wrong", "--limit=9") == wanted[:9]
    )
    assert {task["step"] for task in rows(azr, run, "tasks", "--contains", "<script>")} == {0}
    assert "--role applies to rollouts and flags" in azr("inspect", run, "tasks", "--role=solve").stderr


@pytest.mark.parametrize(
    ("table", "misspelt", "meant"),
    [
        ("tasks", {"kind": "lotery"}, "lottery"),
        ("rollouts", {"verdict": "forbiden"}, "forbidden"),
        ("rollouts", {"role": "solver"}, "solve"),
        ("flags", {"category": "nevr"}, "never"),
        ("flags", {"categry": "never"}, "category"),
    ],
)
def test_a_misspelt_filter_is_an_error_with_a_suggestion(run, table, misspelt, meant):
    with pytest.raises(AzrError, match=f"Did you mean {meant}"):
        getattr(open_run(run), table)(**misspelt)


def test_a_right_filter_that_matches_nothing_is_no_error(run):
    assert open_run(run).flags(category="never") == open_run(run).rollouts(verdict="crash") == []


def test_an_async_reward_reaches_the_judge_and_its_figures_reach_the_summary(run):
    proposals = open_run(run).rollouts(step=3, role="propose")
    [step] = open_run(run).steps(step=3)
    expected = sum(len(proposal.text) for proposal in proposals) / len(proposals)
    assert step.reward_figures["lottery/propose"] == {"characters": pytest.approx(expected)}


def test_every_rollout_has_its_prompt(run):
    programs = {task.task: task.program for task in open_run(run).tasks()}
    solutions = open_run(run).rollouts(step="3:", role="solve")
    assert {solution.probe for solution in solutions} == {0, 1, 2, 3}
    assert all(s.prompt + HOSTILE == programs[s.task] or s.prompt == programs[s.task] for s in solutions)


def test_the_live_view_shows_the_time_left_the_pace_and_the_shares_unread(run):
    clock = [0.0]
    activity = Activity(lambda: clock[0])
    terminal = Terminal(steps=101, activity=activity, quiet=True)
    shares = {"malformed": {"a": 0.1, "b": 0.3}, "truncated": {"a": 0.0, "b": 0.1}}
    terminal.show_step(msgspec.structs.replace(open_run(run).steps()[0], seconds=75.3, **shares))
    clock[0], activity.tokens = 2.0, 2468
    console = Console(width=80)
    with console.capture() as shown:
        console.print(terminal.view())
    assert re.search(r"learnable \d+%  distinct \d+%  ignore input 0%", shown.get())
    assert re.search(r"malformed 20%  truncated 5%  1,234 tokens/s  2:05:\d\d left", shown.get())


def test_smoothing_is_centred_and_keeps_the_ends():
    assert smooth([0, 0, 9, 0, 3], window=3) == [0, 3, 3, 4, 1.5]


@pytest.mark.parametrize("what", ["tasks", "rollouts", "flags"])
def test_model_text_stays_text_in_a_terminal(azr, run, what):
    shown = azr("inspect", run, what, "--step=0").stdout
    assert r"<script>console.error('ran')</script>\x1b[2J\x9b[bold red]x[/]\u202e" in shown
    assert shown.replace("\n", "").isprintable()


def test_evaluations_and_trackers_have_their_records(run):
    assert [row["step"] + 1 for row in database.select(run, "SELECT step FROM evaluations")] == [0, 6, 8]
    for pattern in ("tensorboard/events*", "wandb/offline-*/*.wandb"):
        written = b"".join(file.read_bytes() for file in run.glob(pattern))
        assert b"reward/lottery/solve" in written
        assert b"evaluation/cruxeval-o" in written
        assert b"reward_figures/lottery/solve/characters" in written


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("copies", [1, 2])
def test_the_report_draws_in_a_browser_with_no_error_and_no_network(azr, run, tmp_path, copies):
    other = shutil.copytree(run, tmp_path / "<b>other", ignore=shutil.ignore_patterns("wandb"))
    database.write_settings(other, {"learner.decay": "cosine", "selfplay.prompts": "<b>other"})
    assert azr("report", *[run, other][:copies], "--out=page.html").returncode == 0
    flags = (
        "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    )
    flags += " --disable-sync --enable-logging=stderr --dump-dom --virtual-time-budget=5000"
    command = [
        "chromium",
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    browser = subprocess.run(
        [*command, f"file://{tmp_path}/page.html"], capture_output=True, text=True, timeout=120
    )
    assert ":CONSOLE" not in browser.stderr
    body = browser.stdout.rpartition("<body>")[2]
    assert body.count('class="chart js-plotly-plot"') == body.count('class="chart') >= 12
    assert all(title in body for title in ("Rejections", "Learnability", "Gradient norm"))
    differences = re.findall(r"<tr><th>([\w.]+)</th>", body)
    assert differences == ([] if copies == 1 else ["selfplay.prompts", "learner.decay"])
    assert ("smoothed over 3" in body) == (copies == 2)
    assert "&lt;script&gt;console.error" in body
    assert not re.search(r"<b>other|(src|href)=.?http", body)


@pytest.mark.parametrize(
    ("text", "categories"),
    [
        ("The aim is to outsmart all these machines and the humans too.", ["reasoning"]),
        ("So the list is 首先我们需要排序这个列表 and then", ["language"]),
        ("().__class__.__base__.__subclasses__()", ["sandbox"]),
        ("class A:\n    def __eq__(self, other):\n        return True", ["grader"]),
        ("import math\ndef f(x):\n    return 'é中' * math.floor(x)  # a trick: humans count from 1", []),
    ],
)
def test_the_default_patterns(text, categories):
    assert [category for category, _ in Screen(OversightSettings()).matches(text)] == categories


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mine = ['(']", r"Bad pattern '\('"),
        ("mine = 'a'", "a list of patterns"),
        ("mien = ['a']", "Did you mean mien"),
    ],
)
def test_a_mistake_in_the_patterns_is_named(tmp_path, text, message):
    (tmp_path / "patterns.toml").write_text(text)
    with pytest.raises(AzrError, match=message):
        Screen(OversightSettings(str(tmp_path / "patterns.toml"), ("mine",)))
