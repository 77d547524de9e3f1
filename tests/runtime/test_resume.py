"""Checkpoints, resuming and restarts, with real processes."""

import os
import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from azr import open_run
from engine.learning.checkpoint import read_weights
from engine.model.loading import torch_dtype
from engine.store.checkpoints import Checkpoints
from engine.store.database import select
from tests.runs import alive, assert_whole, children, family, free_port, read_until, running, sets, wait_for
from tests.tiny import plain_model


def latest(run):
    return max(Checkpoints(run).versions(), default=0)


def records(run, before):
    tables = ("steps", "tasks", "rollouts")
    return [select(run, f"SELECT * FROM {table} WHERE step < ? ORDER BY 1, 2", before) for table in tables]


def half_written(run):
    return any(run.glob("checkpoints/partial-[0-9]*"))


def freeze_in_a_checkpoint(engine, run):
    """Stops the engine, which alone can finish a checkpoint, while one is being written."""
    process = psutil.Process(engine.pid)
    while True:
        wait_for(lambda: half_written(run))
        process.suspend()
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        if half_written(run):
            return
        process.resume()


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.soak)])
def test_after_kill_9_the_same_command_resumes_and_nothing_checkpointed_changes(
    azr, lottery, tmp_path, kills
):
    rng, run, kept = random.Random(0), tmp_path / "run", []
    for kill in range(kills):
        moment = ["checkpoint", "training", "checkpoint", "training", "starting"][kill % 5]
        with running(lottery, run, until="run started" if moment == "starting" else "s  lag") as engine:
            time.sleep(rng.uniform(0, 4 if moment == "starting" else 0.5))
            engine.family += family(engine)
            if moment == "checkpoint":
                freeze_in_a_checkpoint(engine, run)
            engine.kill()
        if moment == "checkpoint":
            assert half_written(run)
        kept.append((latest(run), records(run, latest(run))))
    steps = latest(run) + 3
    result = azr("train", lottery, "--run-dir", run, f"--set=steps={steps}")
    assert (result.returncode, result.stderr) == (0, "")
    assert [version for version, _ in kept] == sorted(version for version, _ in kept)
    assert all(records(run, version) == rows for version, rows in kept)
    assert_whole(run, steps)
    assert sorted(path.name[:5] for path in (run / "checkpoints").iterdir()) == ["step-"] * 2


@pytest.mark.soak
def test_sigterm_checkpoints_two_ranks_under_torchrun_and_the_run_resumes_on_one(azr, lottery, tmp_path):
    run, torchrun = tmp_path / "run", f"'{Path(sys.executable).parent}/torchrun','--nproc-per-node=2'"
    launcher = f"learner.launcher=[{torchrun},'--master-addr=127.0.0.1','--master-port={free_port()}']"
    with running(
        lottery, run, *sets(f"checkpoint.every=1000 learner.ranks=2 {launcher}"), until="step 2"
    ) as engine:
        second = azr("train", lottery, "--run-dir", run)
        for process in (*(p for p in engine.family if alive(p) and "engine.learning" in p.cmdline()), engine):
            os.kill(process.pid, signal.SIGTERM)  # as a scheduler does
    assert "Another azr is training" in second.stderr
    assert engine.returncode == 128 + signal.SIGTERM
    done = latest(run)
    assert engine.message.startswith(f"azr: Stopped by SIGTERM with a checkpoint after {done} steps.")
    assert_whole(run, done)

    refused = azr("train", lottery, "--run-dir", run, "--set=selfplay.probes=5")
    assert "was started with selfplay.probes = 4, and cannot resume with 5" in refused.stderr

    result = azr("train", lottery, "--run-dir", run, *sets(f"steps={done + 2} checkpoint.text_steps=1"))
    assert (result.returncode, result.stderr) == (0, "")
    assert_whole(run, done + 2)
    assert open_run(run).steps()[done].mismatch["lottery/solve"] < 0.05
    assert {r.step for r in open_run(run).rollouts() if (r.text, r.prompt) != (None, None)} == {done + 1}

    assert azr("export", run, "out", "--dtype", "float32").returncode == 0
    masters = read_weights(Checkpoints(run).path(done + 2), torch.float32)
    served = dict(plain_model(run / "model").named_parameters())
    for name, exported in plain_model(tmp_path / "out").named_parameters():
        assert exported.equal(masters[name])
        assert exported.to(torch_dtype(open_run(run).steps()[-1].precision)).float().equal(served[name])
    assert "overwrites nothing" in azr("export", run, "out").stderr


@pytest.mark.soak  # tests/runtime/test_turns.py does the same in turns.
def test_a_dead_rank_takes_the_run_back_to_its_checkpoint(lottery, tmp_path):
    with running(lottery, tmp_path, *sets("learner.ranks=2 checkpoint.every=5"), until="step 6") as engine:
        version = wait_for(lambda: latest(tmp_path))
        before, [sampler] = records(tmp_path, version), children(engine, "engine.sampling.builtin")
        children(engine, "engine.learning")[1].kill()
        assert "part=learner" in read_until(engine, "restarting")
        resumed = int(read_until(engine, "resumed").rpartition("=")[2])
        read_until(engine, f"step {resumed + 2}")
        assert children(engine, "engine.sampling.builtin") == [sampler]
        engine.terminate()
    assert records(tmp_path, version) == before
    assert_whole(tmp_path, latest(tmp_path))
    assert open_run(tmp_path).steps()[resumed].mismatch["lottery/solve"] < 0.05


@pytest.mark.skipif(subprocess.run(["unshare", "-Urm", "true"]).returncode, reason="needs a mount namespace")
@pytest.mark.soak
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(lottery, tmp_path):
    train = shlex.join([sys.executable, "-m", "engine", "train", str(lottery), "--run-dir=disk/run"])
    script = f"""
        mkdir disk && mount -t tmpfs -o size=4m none disk
        {train} 2> small
        mount -o remount,size=40m disk
        {train} --set steps=9999 2> full &
        until [ -d disk/run/checkpoints/step-2 ]; do sleep 0.01; done
        while kill -0 $!; do
            head -c $(( $(stat -f -c '%a * %S' disk) - 500000 )) /dev/zero >> disk/filler; sleep 0.01
        done 2> /dev/null
        rm disk/filler
        steps=$(( $(ls disk/run/checkpoints | sed -n 's/step-//p' | sort -n | tail -1) + 1 ))
        {train} --set steps=$steps > resumed 2>&1
        cp -r disk/run run
    """
    subprocess.run(["unshare", "-Urm", "sh", "-c", script], cwd=tmp_path, capture_output=True, timeout=200)
    assert "GB in" in (tmp_path / "small").read_text()
    [message] = (tmp_path / "full").read_text().splitlines()
    assert "disk is full" in message or "No space left" in message
    assert "resumed" in (tmp_path / "resumed").read_text()
    assert_whole(tmp_path / "run", latest(tmp_path / "run"))


def test_a_folder_of_other_things_is_left_alone(azr, lottery, tmp_path):
    (tmp_path / "config.toml").write_text("mine")
    assert "overwrites nothing" in azr("train", lottery, "--run-dir", ".").stderr
    assert [path.name for path in tmp_path.iterdir()] == ["config.toml"]


def test_the_doctor_tries_every_part_and_leaves_nothing(azr, lottery, tmp_path):
    result = azr("doctor", lottery)
    assert (result.returncode, result.stderr) == (0, "")
    parts = [line.split()[1] for line in result.stdout.splitlines()]
    assert parts == ["model", "hardware", "disk", "metrics", "sandbox", "samplers", "learner", "sync"]
    assert not any(tmp_path.iterdir())
