"""A run resumes only as itself, and from a whole checkpoint. Each test damages a copy of one run."""

import json
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from azr import open_run
from tests.runs import assert_whole, sets

TASK = {"kind": "lottery", "program": "def f(x): return x + 1", "input": "1"}
FILES = {
    "mine.py": "from helper import BONUS\ndef reward(*given):\n    return given[-1] + BONUS\n",
    "helper.py": "BONUS = 0\n",
    "prompts/lottery.solve.jinja": "{{ task.program }}\n",
    "seeds.jsonl": json.dumps(TASK),
}
OWN_FILES = "model=base rewards.custom=mine:reward selfplay.prompts=prompts selfplay.seed_file=seeds.jsonl"


@pytest.fixture(scope="module")
def original(lottery, tiny, tmp_path_factory):
    """A folder with the user's files, and a run of four steps that has checkpoints after two and four."""
    folder = tmp_path_factory.mktemp("original")
    shutil.copytree(tiny, folder / "base")
    (folder / "prompts").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "engine", "train", lottery, "--run-dir=run", *sets(OWN_FILES)]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, umask=0o027)
    return folder


@pytest.fixture
def run(original, tmp_path):
    shutil.copytree(original, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "run"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def damage(run, version):
    with (run / f"checkpoints/step-{version}/__0_0.distcp").open("r+b") as file:
        file.seek(20_000)
        file.write(bytes(4096))


def test_the_weights_follow_the_umask(original):
    assert stat.S_IMODE((original / "run/model/model.safetensors").stat().st_mode) == 0o640


@pytest.mark.parametrize("how", ["behind", "emptied", "truncated"])
def test_a_database_that_lacks_steps_is_refused_and_nothing_changes(azr, run, how):
    with closing(sqlite3.connect(run / "run.db")) as database, database:
        for table in ("steps", "tasks", "rollouts"):
            database.execute(f"DELETE FROM {table} WHERE step >= ?", [3 if how == "behind" else -1])
    if how == "truncated":
        (run / "run.db").write_bytes(b"")
    before = contents(run)
    assert "Put back" in azr("train", "run", "--set=steps=6").stderr
    assert contents(run) == before


def test_all_differences_are_named_at_once_and_only_the_users_own_can_be_accepted(azr, run, tmp_path):
    changed = ["helper.py", "prompts/lottery.solve.jinja", "seeds.jsonl", "base/tokenizer.json"]
    for name in changed:
        (tmp_path / name).write_text((tmp_path / name).read_text() + "\n ")
    config = tmp_path / "base/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.5}))
    with (tmp_path / "base/model.safetensors").open("r+b") as weights:
        weights.seek(-2, os.SEEK_END)
        weights.write(b"??")
    before = contents(run)
    message = azr("train", "run", *sets("steps=6 seed=9 selfplay.probes=5")).stderr
    for words in (*changed, "config.json", "safetensors"):
        assert f"{words} has changed" in message
    assert "seed = 0" in message
    assert "selfplay.probes = 4" in message
    assert "mine.py" not in message

    message = azr("train", "run", "--set=steps=6", "--accept-changes").stderr
    assert ("tokenizer.json" in message, "helper.py" in message) == (True, False)
    assert contents(run) == before


def test_moved_files_and_a_mended_plug_in_resume_after_the_model_folder_was_taken(azr, run, tmp_path):
    (tmp_path / "base").rename(tmp_path / "elsewhere")
    (tmp_path / "prompts").rename(tmp_path / "mine")
    (tmp_path / "mine/lottery.solve.jinja").write_bytes("{{ task.program }}\r\n".encode("utf-8-sig"))
    (tmp_path / "helper.py").write_text("BONUS = 100\n")
    taken = (run / "model").rename(tmp_path / "taken")
    command = ["train", "run", *sets("steps=5 model=elsewhere selfplay.prompts=mine")]
    message = azr(*command).stderr
    assert message.count("has changed") == 1
    assert "--accept-changes" in message

    result = azr(*command, "--accept-changes")
    assert (result.returncode, result.stderr) == (0, "")
    assert_whole(run, 5)
    assert [step.reward["lottery/solve"] > 50 for step in open_run(run).steps()] == [False] * 4 + [True]
    manifest = json.loads((run / "inputs/manifest.json").read_text())
    assert manifest["changes"] == [{"step": 4, "files": ["code/helper.py"]}]
    assert (run / "inputs/before-step-4/code/helper.py").read_text() == FILES["helper.py"]
    assert {path.name for path in (run / "model").iterdir()} == {path.name for path in taken.iterdir()}


def test_going_back_takes_the_model_and_the_database_along(azr, run, tmp_path):
    later = (run / "model/model.safetensors").read_bytes()
    shutil.rmtree(run / "checkpoints/step-4")
    (tmp_path / "tasks.jsonl").write_text(json.dumps(TASK))
    assert azr("eval", "run", "--suite=tasks=tasks.jsonl").returncode == 0
    [scored] = tmp_path.glob("evals/run-step-2-*/model.safetensors")
    assert scored.read_bytes() != later

    assert "has finished 2 steps" in azr("train", "run", "--set=steps=2").stdout
    assert (run / "model/model.safetensors").read_bytes() == scored.read_bytes()
    assert_whole(run, 2)


def test_a_damaged_checkpoint_is_neither_exported_nor_resumed(azr, run):
    damage(run, 4)
    assert "fails its checksum. Try --step=2." in azr("export", "run", "out").stderr
    result = azr("train", "run", "--set=steps=3")
    assert "a damaged checkpoint was set aside" in result.stdout
    assert "resumed  step=2" in result.stdout
    assert_whole(run, 3)
    assert (run / "checkpoints/damaged-4-1/model/model.safetensors").exists()

    damage(run, 2)
    damage(run, 3)
    before = contents(run)
    assert "no earlier checkpoint is whole" in azr("train", "run", "--set=steps=5").stderr
    assert contents(run) == before


@pytest.mark.soak
def test_a_run_that_never_finished_a_step_takes_other_settings(azr, lottery, tmp_path):
    (tmp_path / "mine.py").write_text("def reward(*_): return 1 / 0")
    command = ["train", lottery, "--run-dir=run", *sets("steps=1 rewards.custom=mine:reward")]
    assert "ZeroDivisionError" in azr(*command, "--set=selfplay.batch_size=3").stderr
    (tmp_path / "mine.py").write_text("def reward(*_): return 1.5")
    assert azr(*command).returncode == 0
    assert_whole(tmp_path / "run", 1)
    assert len(open_run(tmp_path / "run").rollouts(step=-1)) == 6


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("seed=99999999999999999999", "64 bits"),
        ("selfplay.batch_size=100000000", "<= 16384"),
        ("selfplay.probes=1", "solved always or never"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_a_folder_is_made(
    azr, lottery, tmp_path, setting, words
):
    assert words in azr("train", lottery, "--run-dir=run", "--set", setting).stderr
    assert not (tmp_path / "run").exists()


def test_a_lone_surrogate_makes_a_task_invalid(azr, tmp_path):
    line = {"kind": "induction", "program": "f = abs", "inputs": ["1", "2"], "message": "\ud800"}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(line))
    assert json.loads(azr("check", "tasks.jsonl").stdout)["reason"] == "syntax"


@pytest.mark.parametrize("limit", ["-n 24", "-f 8"])
def test_a_low_ulimit_is_named(tmp_path, limit):
    (tmp_path / "tasks.jsonl").write_text(json.dumps(TASK | {"kind": "deduction"}))
    command = f"ulimit {limit}; exec {Path(sys.executable)} -m engine check tasks.jsonl"
    message = subprocess.run(["bash", "-c", command], cwd=tmp_path, capture_output=True, text=True).stderr
    assert f"ulimit {limit[:2]}" in message
    assert "seccomp" not in message
