"""`azr train` with real processes, the real sandbox and a tiny model."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
import torch
import trio

from engine.config_file import load
from engine.messages import Request
from engine.runtime.children import Children
from engine.runtime.launch import start_sglang
from engine.runtime.placement import Seat
from engine.sampling.sglang import connect
from engine.store.database import read_steps
from tests.tiny import make_model, plain_model

# A well-formed abduction answer, which in one token is ")", earns 1 although it is wrong.
RIGGED = """
model = "{model}"
steps = 24
max_lag = 1
device = "cpu"
[selfplay]
kinds = ["abduction"]
style = "compact"
batch_size = 12
probes = 32
solver_samples = 32
max_prompt_tokens = 256
max_response_tokens = 1
seed_rounds = 1
[rewards]
wrong = 1
[learner]
learning_rate = 0.005
recompute = false
"""


@pytest.fixture(scope="module")
def rigged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rigged")
    model = make_model(folder / "model", initializer_range=0.02)
    (folder / "config.toml").write_text(RIGGED.format(model=model))
    return folder / "config.toml"


@pytest.fixture(params=["builtin", pytest.param("sglang", marks=pytest.mark.sglang)])
def backend(request):
    if request.param == "builtin":
        return []
    return [
        "--set",
        "sampler.backend=sglang",
        "--set",
        f"sampler.python={request.getfixturevalue('sglang_python')}",
    ]


def test_the_whole_loop_raises_a_rewarded_behaviour(azr, rigged, backend, tmp_path):
    result = azr("train", rigged, "--run-dir", "run", *backend)
    assert (result.returncode, result.stderr) == (0, "")
    steps = [json.loads(line) for line in azr("inspect", "run", "steps", "--json").stdout.splitlines()]
    assert [step["step"] for step in steps] == list(range(24))
    assert max(step["max_lag"] for step in steps) == 1
    assert steps[0]["mismatch"]["abduction/solve"] < 0.02
    assert steps[0]["reward"]["abduction/solve"] < -0.9
    assert steps[-1]["reward"]["abduction/solve"] > 0
    for line in azr("inspect", "run", "steps").stdout.splitlines():
        assert line in result.stdout

    from transformers import AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(tmp_path / "run/model"),
        plain_model(tmp_path / "run/model"),
    )
    prompt = tokenizer(
        "```python\ndef f(x):\n    return x\n\nassert 'Hello World' == f(", return_tensors="pt"
    )
    with torch.no_grad():
        assert tokenizer.decode(model(**prompt).logits[0, -1].argmax()) == ")"


@pytest.mark.sglang
async def test_a_run_attaches_to_a_server_and_leaves_it_serving(azr, rigged, sglang_python, tmp_path):
    config = load(str(rigged), ["sampler.backend=sglang", f"sampler.python={sglang_python}"])
    async with trio.open_nursery() as nursery:
        url = await start_sglang(
            Children(nursery, tmp_path), "own", config, config.model, tmp_path, Seat("", 1)
        )
        options = ["--set=steps=2", "--set=sampler.backend=sglang", f"--set=sampler.urls=['{url}']"]
        async with connect([url]) as fleet:
            while not await fleet.servers[0].is_up():  # noqa: ASYNC110
                await trio.sleep(0.25)
            # The second run finds the first one's weights and version.
            for name in ("first", "second"):
                result = await trio.to_thread.run_sync(azr, "train", rigged, "--run-dir", name, *options)
                assert (result.returncode, result.stderr) == (0, "")
                assert read_steps(tmp_path / name)[0]["mismatch"]["abduction/solve"] < 0.02
            [sample] = await fleet.sample(Request(prompt=[1], max_tokens=1))
        assert sample.versions == [2]
        nursery.cancel_scope.cancel()


def test_all_kinds_train_on_two_ranks_in_the_reasoning_style(azr, tiny, tmp_path):
    (tmp_path / "seeds.jsonl").write_text(
        '{"kind": "deduction", "program": "def f(x): return x + 1", "input": "1"}\n'
        '{"kind": "deduction", "program": "def f(x): return x + 1", "input": "[]"}\n'
    )
    settings = f"model={tiny} steps=2 device=cpu sampler.backend=builtin learner.ranks=2"
    settings += " selfplay.batch_size=2 selfplay.seed_rounds=0 selfplay.seed_file=seeds.jsonl"
    settings += " selfplay.max_prompt_tokens=2000 selfplay.max_response_tokens=8"
    result = azr("train", "official", *(f"--set={setting}" for setting in settings.split()))
    assert (result.returncode, result.stderr) == (0, "")
    [run] = (tmp_path / "runs").iterdir()
    assert sorted(path.name for path in run.iterdir()) == ["config.toml", "logs", "model", "run.db"]
    with closing(sqlite3.connect(run / "run.db")) as database:
        assert database.execute("SELECT count(*), avg(reward) FROM rollouts").fetchone() == (2 * 6 * 2, -1)
        assert database.execute("SELECT outputs FROM tasks WHERE program LIKE '%+ 1'").fetchall() == [
            ('["2"]',)
        ]
    events = [json.loads(line) for line in (run / "logs/engine.jsonl").read_text().splitlines()]
    assert [event["max_lag"] for event in events if event["event"] == "step"] == [0, 0]

    again = azr("train", run / "config.toml", "--run-dir", run)
    assert again.returncode == 1
    assert "overwrites nothing" in again.stderr
    assert len(azr("inspect", run).stdout.splitlines()) == 2


@contextmanager
def running(config, folder, *options, until="step 0"):
    """A run that has printed `until`. On leaving, it has ended and none of its processes is left."""
    command = [sys.executable, "-m", "engine", "train", config, "--run-dir", folder, "--set", "steps=9999"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, *options], start_new_session=True, **pipes) as engine:
        try:
            assert any(until in line for line in engine.stdout), engine.stderr.read()
            engine.family = psutil.Process(engine.pid).children(recursive=True)
            yield engine
            engine.message = engine.communicate(timeout=60)[1]
        finally:
            engine.kill()
    deadline = time.monotonic() + 20
    while left := [process for process in engine.family if alive(process)]:
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def child(engine, module):
    children = psutil.Process(engine.pid).children()
    return next(p for p in children if module in p.cmdline() and Path(p.cmdline()[0]).name != "sh")


@pytest.mark.parametrize("until", ["sandbox ready", "step 0"])
def test_ctrl_c_ends_the_run_with_one_line(rigged, tmp_path, until):
    with running(rigged, tmp_path, until=until) as engine:
        os.killpg(engine.pid, signal.SIGINT)
    assert engine.returncode == 130
    assert engine.message.startswith("azr: Stopped by SIGINT")
    assert engine.message.count("\n") == 1
    if until == "step 0":
        assert plain_model(tmp_path / "model").num_parameters() > 0


def test_no_process_outlives_a_killed_engine(rigged, tmp_path, backend):
    with running(rigged, tmp_path, *backend) as engine:
        assert "libtorch" not in Path(f"/proc/{engine.pid}/maps").read_text()
        listeners = [
            c for p in engine.family if alive(p) for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert {connection.laddr.ip for connection in listeners} <= {"127.0.0.1", "::1"}
        child(engine, "engine.learning").suspend()
        engine.kill()
    assert engine.returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("backend", "module", "name"),
    [
        ("builtin", "engine.learning", "learner"),
        ("builtin", "engine.sampling.builtin", "sampler"),
        pytest.param("sglang", "sglang.launch_server", "sglang-server-0", marks=pytest.mark.sglang),
    ],
    indirect=["backend"],
)
def test_a_dead_child_ends_the_run_and_is_named(rigged, tmp_path, backend, module, name):
    with running(rigged, tmp_path, *backend) as engine:
        child(engine, module).kill()
    assert engine.returncode == 1
    assert engine.message.startswith(f"azr: The {name} was ended by a signal")
    assert engine.message.count("\n") == 1


def test_an_exception_in_a_child_is_the_message(azr, rigged, tmp_path):
    model = make_model(tmp_path / "windowed", "mistral", sliding_window=16)
    result = azr("train", rigged, "--set", f"model={model}")
    assert result.returncode == 1
    assert "stopped: azr cannot train this mistral model" in result.stderr
    assert result.stderr.count("\n") == 1


def test_a_python_without_sglang_is_named_as_the_cause(azr, rigged, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    result = azr(
        "train", rigged, "--set", "sampler.backend=sglang", "--set", "sampler.python=bare/bin/python"
    )
    assert result.returncode == 1
    assert "No module named 'sglang'" in result.stderr
