"""What users made with release 0.1.0 still works.

`format-1.tar.gz` holds a run of two steps that 0.1.0 wrote, with its model, and what its `azr inspect --json`
printed. `mine.py` and `mine.toml` are the plug-in in its docs.
"""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from azr import export, open_run
from tests.runs import assert_whole, sets

HERE = Path(__file__).parent
TABLES = ("steps", "tasks", "rollouts", "flags")


@pytest.fixture
def run(tmp_path):
    with tarfile.open(HERE / "format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "run"


def assert_reads_as_it_did(azr, run):
    for table in TABLES:
        then = [json.loads(line) for line in (run.parent / f"{table}.jsonl").read_text().splitlines()]
        now = [
            json.loads(line) for line in azr("inspect", run, table, "--step=:1", "--json").stdout.splitlines()
        ]
        assert then
        assert all(old.items() <= new.items() for old, new in zip(then, now, strict=True))
    assert [(e.version, e.score.pass_at) for e in open_run(run).evaluations()[:2]] == [
        (0, {1: 0}),
        (2, {1: 0}),
    ]


def test_its_run_is_read_whole_and_left_as_it_is(azr, run, tmp_path):
    stored = (run / "run.db").read_bytes()
    assert_reads_as_it_did(azr, run)
    assert azr("report", run).returncode == 0
    export(run, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").read_bytes() == (run / "model/model.safetensors").read_bytes()
    refused = azr("train", "run", *sets("steps=4 learner.lora_rank=4"))
    assert "started with learner.lora_rank = 0" in refused.stderr
    assert (run / "run.db").read_bytes() == stored


def test_its_run_resumes(azr, run):
    result = azr("train", "run/config.toml", "--run-dir=run", *sets("steps=4 precision=float32"))
    assert (result.returncode, result.stderr) == (0, "")
    assert "resumed  step=2" in result.stdout
    assert_whole(run, 4)
    assert_reads_as_it_did(azr, run)
    assert {r.step for r in open_run(run).rollouts() if r.prompt is not None} == {2, 3}
    assert json.loads((run / "model/config.json").read_text())["dtype"] == "float32"


def test_its_run_resumes_by_its_own_config_with_a_reader_open_and_its_model_moved(azr, run, tmp_path):
    (run / "model").rename(tmp_path / "moved")
    with closing(sqlite3.connect(run / "run.db")) as notebook:
        cursor = notebook.execute("SELECT * FROM rollouts")
        result = azr("train", "run", "--set=steps=3")
        assert (result.returncode, result.stderr) == (0, "")
        assert_whole(run, 3)
        cursor.close()
    assert "has finished 3 steps" in azr("train", "run").stdout
    assert {r.step for r in open_run(run).rollouts() if r.prompt is not None} == {2}
    assert (run / "model/tokenizer.json").exists()


def test_its_documented_plug_in_trains_unchanged(azr, tiny, tmp_path):
    for name in ("mine.py", "mine.toml"):
        shutil.copy(HERE / name, tmp_path)
    settings = f"model={tiny} steps=1 metrics.port=0 selfplay.batch_size=2 selfplay.seed_rounds=0"
    settings += " selfplay.max_prompt_tokens=2000 selfplay.max_response_tokens=8"
    result = azr("train", "mine.toml", *sets(settings))
    assert (result.returncode, result.stderr) == (0, "")
    solutions = open_run(tmp_path / "runs/mine").rollouts(kind="typing", role="solve")
    assert len(solutions) == 2
    assert [s.reward for s in solutions] == pytest.approx([-1 - s.tokens / 10_000 for s in solutions])
    line = '{"kind": "typing", "program": "def f(x): return x / 2", "input": "4", "answer": "float"}'
    (tmp_path / "tasks.jsonl").write_text(line)
    assert '"correct": true' in azr("check", "tasks.jsonl", "--set=selfplay.kinds=['mine:TYPING']").stdout
