"""`azr train` with real processes, the real sandbox and a tiny model."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

from azr import open_run
from tests.runs import alive, children, running, sets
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
[metrics]
port = 0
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


@pytest.mark.parametrize(
    ("backend", "lora_rank"),
    [
        ("builtin", 0),
        pytest.param("builtin", 8, marks=pytest.mark.soak),
        pytest.param("sglang", 0, marks=[pytest.mark.sglang, pytest.mark.soak]),
        pytest.param("sglang", 8, marks=[pytest.mark.sglang, pytest.mark.soak]),
    ],
)
def test_the_whole_loop_raises_a_rewarded_behaviour(
    azr, rigged, sampler_options, backend, lora_rank, tiny, tmp_path
):
    options = [f"--set=learner.lora_rank={lora_rank}", *sampler_options(backend)]
    if lora_rank:  # The head stays frozen, so its weights must be large enough to single a token out.
        options.append(f"--set=model={tiny}")
    result = azr("train", rigged, "--run-dir", "run", *options)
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


def test_all_kinds_train_on_two_ranks_in_the_reasoning_style(azr, tiny, tmp_path):
    (tmp_path / "seeds.jsonl").write_text(
        '{"kind": "deduction", "program": "def f(x): return x + 1", "input": "1"}\n'
        '{"kind": "deduction", "program": "def f(x): return x + 1", "input": "[]"}\n'
    )
    settings = f"model={tiny} steps=2 device=cpu sampler.backend=builtin learner.ranks=2 metrics.port=0"
    settings += " selfplay.batch_size=2 selfplay.seed_rounds=0 selfplay.seed_file=seeds.jsonl"
    settings += " selfplay.max_prompt_tokens=2000 selfplay.max_response_tokens=8"
    result = azr("train", "official", *sets(settings))
    assert (result.returncode, result.stderr) == (0, "")
    [run] = (tmp_path / "runs").iterdir()
    assert sorted(path.name for path in run.iterdir()) == [
        "checkpoints",
        "config.toml",
        "inputs",
        "lock",
        "logs",
        "model",
        "run.db",
    ]
    with closing(sqlite3.connect(run / "run.db")) as database:
        assert database.execute("SELECT count(*), avg(reward) FROM rollouts").fetchone() == (2 * 6 * 2, -1)
        assert database.execute("SELECT outputs FROM tasks WHERE program LIKE '%+ 1'").fetchall() == [
            ('["2"]',)
        ]
    events = [json.loads(line) for line in (run / "logs/engine.jsonl").read_text().splitlines()]
    assert [event["max_lag"] for event in events if event["event"] == "step"] == [0, 0]

    again = azr("train", run / "config.toml", "--run-dir", run)
    assert (again.returncode, "has finished 2 steps" in again.stdout) == (0, True)
    assert len(azr("inspect", run).stdout.splitlines()) == 2


@pytest.mark.parametrize("until", ["sandbox ready", "step 0"])
def test_ctrl_c_ends_the_run_with_one_line(rigged, tmp_path, until):
    with running(rigged, tmp_path, until=until) as engine:
        os.killpg(engine.pid, signal.SIGINT)
    assert engine.returncode == 130
    assert engine.message.startswith("azr: Stopped by SIGINT")
    assert engine.message.count("\n") == 1
    if until == "step 0":
        assert plain_model(tmp_path / "model").num_parameters() > 0


def test_no_process_or_shared_memory_outlives_a_killed_engine(rigged, tmp_path):
    with running(rigged, tmp_path) as engine:
        assert "libtorch" not in Path(f"/proc/{engine.pid}/maps").read_text()
        processes = [psutil.Process(engine.pid), *filter(alive, engine.family)]
        listeners = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listeners} <= {"127.0.0.1", "::1"}
        [snapshots] = [
            p.cmdline()[-1] for p in processes if alive(p) and "/dev/shm/" in "".join(p.cmdline()[-1:])
        ]
        children(engine, "engine.learning")[0].suspend()
        engine.kill()
    assert engine.returncode == -signal.SIGKILL
    assert not Path(snapshots).exists()


@pytest.mark.parametrize(
    ("module", "name"), [("engine.learning", "learner"), ("engine.sampling.builtin", "sampler")]
)
def test_a_dead_child_with_no_restart_left_ends_the_run_and_is_named(rigged, tmp_path, module, name):
    with running(rigged, tmp_path, "--set=max_restarts=0") as engine:
        children(engine, module)[0].kill()
    assert engine.returncode == 1
    assert engine.message.startswith(f"azr: The {name} was ended by a signal")
    assert engine.message.count("\n") == 1


def test_an_update_that_is_not_finite_is_skipped_and_its_version_served(azr, lottery, tiny, inject, tmp_path):
    inject(
        "engine.learning",
        "backward = torch.Tensor.backward",
        "torch.Tensor.backward = lambda loss: backward(loss * float('nan'))",
    )
    result = azr("train", lottery, "--run-dir=run", *sets("steps=3 max_lag=0"))
    assert (result.returncode, result.stdout.count("update skipped")) == (0, 3)
    run = open_run(tmp_path / "run")
    assert {(rollout.step, rollout.version) for rollout in run.rollouts(step="0:")} == {
        (0, 0),
        (1, 1),
        (2, 2),
    }
    pairs = zip(plain_model(run.model).parameters(), plain_model(tiny).parameters(), strict=True)
    assert all(after.equal(before) for after, before in pairs)


def test_an_exception_in_a_child_is_the_message(azr, rigged, inject):
    inject(
        "engine.learning",
        "from engine.errors import AzrError",
        "def refuse(*_, **__): raise AzrError('no optimizer today')",
        "torch.optim.AdamW = refuse",
    )
    result = azr("train", rigged)
    assert result.returncode == 1
    assert "stopped: no optimizer today" in result.stderr
    assert result.stderr.count("\n") == 1


def test_a_python_without_sglang_is_named_as_the_cause(azr, rigged, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    result = azr(
        "train", rigged, "--set", "sampler.backend=sglang", "--set", "sampler.python=bare/bin/python"
    )
    assert result.returncode == 1
    assert "No module named 'sglang'" in result.stderr
