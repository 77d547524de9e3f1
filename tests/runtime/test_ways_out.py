"""Every way out of a run saves its finished steps. Each mishap strikes the run that the last one left."""

import json
import os
import pty
import shlex
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import psutil
import pytest

from azr import open_run
from engine.store.checkpoints import Checkpoints
from tests.runs import assert_whole, children, read_until, running, sets, wait_for

NEVER_DUE = "checkpoint.every=9999"


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def latest(run):
    return max(Checkpoints(run).versions(), default=0)


@contextmanager
def saving(config, run, options=""):
    """A run that has finished a new step. On leaving, all its steps must be in a checkpoint."""
    before = latest(run)
    with running(config, run, *sets(f"{NEVER_DUE} {options}"), until="s  lag") as engine:
        yield engine
    assert latest(run) > before, engine.message
    assert_whole(run, latest(run))
    assert len(open_run(run).steps()) == latest(run)


def test_a_hang_up_a_closed_pipe_a_dead_sampler_and_a_rename(lottery, tmp_path):
    run = tmp_path / "run"
    with saving(lottery, run) as engine:
        engine.send_signal(signal.SIGHUP)
    assert engine.returncode == 128 + signal.SIGHUP

    with saving(lottery, run) as engine:
        with open(os.devnull) as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), engine.stdout.fileno())  # as `| head` leaves it
        engine.wait(timeout=100)
    assert engine.returncode == 128 + signal.SIGPIPE
    assert "closing of its output with a checkpoint" in engine.message

    with saving(lottery, run) as engine:
        children(engine, "engine.sampling.builtin")[0].kill()
    assert "The sampler was ended by a signal" in engine.message

    before = latest(run)
    with running(lottery, run, *sets(NEVER_DUE), until="s  lag") as engine:
        renamed = run.rename(tmp_path / "renamed")
    assert f"`azr train {renamed}` resumes it" in engine.message
    assert not run.exists()
    assert latest(renamed) > before
    assert_whole(renamed, latest(renamed))


@pytest.mark.soak
def test_ctrl_c_on_a_pipeline_and_a_terminal_that_closes(lottery, tmp_path):
    run = tmp_path / "run"
    command = [sys.executable, "-m", "engine", "train", str(lottery), "--run-dir=run"]
    command += sets(f"steps=9999 {NEVER_DUE}")
    with subprocess.Popen(
        f"{shlex.join(command)} 2>&1 | tee log", shell=True, start_new_session=True
    ) as shell:
        wait_for(lambda: (tmp_path / "log").exists() and "s  lag" in (tmp_path / "log").read_text())
        family = psutil.Process(shell.pid).children()
        os.killpg(shell.pid, signal.SIGINT)
        assert not psutil.wait_procs(family, timeout=100)[1]
    first = latest(run)
    assert first > 0

    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(["setsid", "--ctty", "--wait", *command], **streams) as engine:
        os.close(theirs)
        while b"s  lag" not in os.read(ours, 1 << 16):
            pass
        os.close(ours)
        engine.wait(timeout=100)
    assert latest(run) > first
    assert_whole(run, latest(run))


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("raises", "mishaps.py, line 11, in raises: ValueError: trouble"),
        ("blocks", "waiting for the reward"),
        pytest.param("hangs", "waiting for the reward", marks=pytest.mark.soak),
        pytest.param("hangs_in_a_thread", "waiting for the reward", marks=pytest.mark.soak),
    ],
)
def test_a_reward_that_raises_or_hangs(lottery, tmp_path, inject, reward, message):
    # The stall is looked for only once the run is training, so that a slow start cannot pass for one.
    inject(
        "engine",
        "from engine.support.activity import Activity",
        "watch = Activity.watch_for_stall",
        "async def later(self, patience):",
        "    while not self.steps_done: await __import__('trio').sleep(0.1)",
        "    await watch(self, patience)",
        "Activity.watch_for_stall = later",
        torch=False,
    )
    with saving(
        lottery, tmp_path / "run", f"rewards.custom=tests.runtime.mishaps:{reward} stall_seconds=4"
    ) as engine:
        (tmp_path / "trouble").touch()
    assert engine.returncode == 1
    assert message in engine.message


@pytest.mark.soak
def test_sigterm_ends_a_run_whose_reward_hangs(lottery, tmp_path):
    with saving(lottery, tmp_path / "run", "rewards.custom=tests.runtime.mishaps:blocks") as engine:
        (tmp_path / "trouble").touch()
        with pytest.raises(subprocess.TimeoutExpired):
            engine.wait(timeout=2)
        engine.terminate()
    assert engine.returncode == 128 + signal.SIGTERM


@pytest.mark.soak
def test_a_second_ctrl_c_ends_a_run_whose_plug_in_blocks_the_engine(lottery, tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text(
        "import pathlib, time, msgspec, tests.runs\n"
        "def grade(judge, task, answer):\n"
        "    pathlib.Path('stuck').touch()\n"
        "    time.sleep(999)\n"
        "KIND = msgspec.structs.replace(tests.runs.LOTTERY, grade=grade)"
    )
    with running(lottery, tmp_path / "run", "--set=selfplay.kinds=['stuck:KIND']", until="seeded") as engine:
        wait_for((tmp_path / "stuck").exists)
        for _ in range(2):
            engine.send_signal(signal.SIGINT)
            with pytest.raises(subprocess.TimeoutExpired):
                engine.wait(timeout=0.5)
    assert engine.returncode == 128 + signal.SIGINT


def test_an_open_cursor_stops_nothing_and_time_alone_brings_a_checkpoint(azr, lottery, tmp_path):
    run = tmp_path / "run"
    with saving(lottery, run, "checkpoint.minutes=0.001") as engine:
        notebook = sqlite3.connect(run / "run.db")
        cursor = notebook.execute("SELECT * FROM rollouts")
        cursor.fetchone()
        read_until(engine, "a reader holds run.db")
        held = len(open_run(run).steps())
        wait_for(lambda: latest(run) > held)
        assert azr("inspect", run, "--step", held).stdout
        engine.terminate()

    steps = latest(run) + 1
    Checkpoints(run).path(latest(run)).rename(tmp_path / "later")  # so that pending rows are rolled back too
    result = azr("train", run, f"--set=steps={steps}")
    assert (result.returncode, result.stderr) == (0, "")
    assert_whole(run, steps)
    assert open_run(run).config.steps == steps

    cursor.close()
    assert "has finished" in azr("train", run).stdout
    with closing(notebook):
        assert notebook.execute("SELECT count(*) FROM steps").fetchone() == (steps,)
    assert not (run / "pending.db").exists()


@pytest.mark.skipif(subprocess.run(["unshare", "-Urm", "true"]).returncode, reason="needs a mount namespace")
def test_weights_go_through_the_disk_once_shared_memory_is_full(lottery, tmp_path):
    train = shlex.join([sys.executable, "-m", "engine", "train", str(lottery), "--run-dir=run"])
    script = f"""
        mount -t tmpfs -o size=40m none /dev/shm
        {train} --set steps=9999 > log 2>&1 &
        until grep -q 'step 0' log || ! kill -0 $!; do sleep 0.01; done
        until grep -q 'shared memory is full' log || ! kill -0 $!; do cat /dev/zero >> /dev/shm/filler; done
        kill $!; wait
    """
    subprocess.run(["unshare", "-Urm", "sh", "-c", script], capture_output=True, timeout=200)
    log = (tmp_path / "log").read_text()
    assert "shared memory is full" in log
    assert "restarting" not in log
    assert_whole(tmp_path / "run", latest(tmp_path / "run"))


def test_a_nan_mismatch_stops_the_run_and_saves_nothing(azr, lottery, tmp_path, inject):
    inject(
        "engine.learning",
        "from engine.learning.trainer import Trainer",
        "step = Trainer.step",
        "def ruin(self, rate):",
        "    for weight in self.model.parameters(): weight.grad = None; weight.data.mul_(float('nan'))",
        "Trainer.step = ruin",
    )
    result = azr("train", lottery, "--run-dir=run")
    assert "On version 1 a sampler's logprobs differ from the learner's by nan" in result.stderr
    assert latest(tmp_path / "run") == 0


@pytest.mark.soak
def test_a_kill_during_the_stops_own_checkpoint_costs_only_the_steps_since_the_last(
    azr, lottery, tmp_path, inject, monkeypatch
):
    run = tmp_path / "run"
    assert azr("train", lottery, "--run-dir=run", "--set=steps=1").returncode == 0
    with monkeypatch.context() as patched:
        patched.setenv("HANG", "1")
        inject(
            "engine.learning",
            "import os, time, engine.learning.checkpoint as checkpoint",
            "if 'HANG' in os.environ: checkpoint.read_weights = lambda *_: time.sleep(999)",
        )
        with running(lottery, run, *sets(NEVER_DUE), until="s  lag") as engine:
            engine.terminate()
            wait_for(lambda: any(run.glob("checkpoints/partial-*/.metadata")))
            engine.kill()
    assert latest(run) == 1
    assert "has finished 1 steps" in azr("train", run, "--set=steps=1").stdout
    assert_whole(run, 1)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-1"]


def test_an_evaluation_that_a_stop_cut_short_is_done_again(azr, lottery, tmp_path, inject):
    inject(
        "engine",
        "import os, signal, trio, engine.runtime.examiner as examiner",
        "evaluate = examiner.Examiner.evaluate",
        "async def stopped(self, version):",
        "    if version and not os.path.exists('stopped'):",
        "        open('stopped', 'w').close()",
        "        os.kill(os.getpid(), signal.SIGTERM)",
        "        await trio.sleep_forever()",
        "    await evaluate(self, version)",
        "examiner.Examiner.evaluate = stopped",
        torch=False,
    )
    task = {"kind": "deduction", "program": "def f(x): return x + 1", "input": "1"}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    command = ["train", lottery, "--run-dir=run", *sets("steps=1 evaluation.suites=['tasks=tasks.jsonl']")]
    assert "with a checkpoint after 1 steps" in azr(*command).stderr
    assert {record.version for record in open_run("run").evaluations()} == {0}
    assert azr(*command).returncode == 0
    assert {record.version for record in open_run("run").evaluations()} == {0, 1}
    assert_whole(tmp_path / "run", 1)
