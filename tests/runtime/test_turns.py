"""Real runs in turns. The learner's and the sampler's processes note when they compute."""

import time
from collections import defaultdict
from itertools import product

import pytest

from azr import open_run
from bench.small_runs import SMALL_RUN
from tests.runs import assert_whole, children, read_until, running, sets, wait_for

# Each process imports this first. A line of the diary is: what, its start, its end, and the process.
SPY = """
import os, sys, time

def note(owner, name, what):
    plain = getattr(owner, name)

    def noted(*arguments, **options):
        start = time.time()
        with open({diary!r}, "a") as diary:
            print(what + "-began", start, start, os.getpid(), file=diary, flush=True)
            try:
                return plain(*arguments, **options)
            finally:
                print(what, start, time.time(), os.getpid(), file=diary)

    setattr(owner, name, noted)

if "engine.learning" in sys.orig_argv:
    from engine.learning.trainer import Trainer
    for name in ("accumulate", "step"):
        note(Trainer, name, "train")
elif "engine.sampling.builtin" in sys.orig_argv:
    from engine.sampling.builtin.decoder import Decoder
    note(Decoder, "advance", "decode")
    note(Decoder, "load", "load")
elif "--multiprocessing-fork" in sys.orig_argv:
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
    note(Scheduler, "run_batch", "decode")
    note(Scheduler, "pause_generation", "pause")
    note(Req, "reset_for_retract", "retract")
    note(WeightUpdater, "update_weights_from_disk", "load")
    note(Scheduler, "load_lora_adapter", "load")
"""


@pytest.fixture
def diary(tmp_path, monkeypatch):
    """Gives the spans so far, by what was done in them."""
    file = tmp_path / "diary"
    file.touch()
    (tmp_path / "sitecustomize.py").write_text(SPY.format(diary=str(file)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    def read():
        spans = defaultdict(list)
        for line in file.read_text().split("\n")[:-1]:
            what, start, end, process = line.split()
            spans[what].append((float(start), float(end), process))
        return spans

    return read


def wait_for_a_turn(diary):
    now = time.time()
    wait_for(lambda: diary()["train-began"][-1][0] > now, seconds=400)


def assert_turns_were_taken(spans):
    """Once a sampler has had weights, it begins no pass while the learner computes, and ends none either."""
    joined = {process: start for start, _, process in reversed(spans["load"])}
    passes = [(start, end) for start, end, process in spans["decode"] if start > joined.get(process, end)]
    assert passes
    assert spans["train"]
    for began, ended, _ in spans["train"]:
        assert not [start for start, end in passes if start < ended and end > began]


def test_the_builtin_sampler_takes_turns_through_a_killed_rank_evaluations_and_a_stop(
    lottery, diary, tmp_path
):
    run = tmp_path / "run"
    (tmp_path / "tasks.jsonl").write_text('{"kind": "lottery", "program": "f = abs", "input": "1"}')
    settings = "placement=turns learner.ranks=2 sampler.threads=1 learner.threads=1 checkpoint.every=3"
    settings += f" evaluation.suites=['tasks={tmp_path}/tasks.jsonl'] evaluation.every=2"
    with running(lottery, run, *sets(f"{settings} evaluation.max_tokens=4"), until="step 5") as engine:
        wait_for(lambda: list(run.glob("checkpoints/step-*")))
        [sampler] = children(engine, "engine.sampling.builtin")
        rank = children(engine, "engine.learning")[1]
        wait_for_a_turn(diary)
        killed_at = time.time()
        rank.kill()
        assert "part=learner" in read_until(engine, "restarting")
        resumed = int(read_until(engine, "resumed").rpartition("=")[2])
        read_until(engine, f"step {resumed + 2}")
        assert children(engine, "engine.sampling.builtin") == [sampler]
        wait_for_a_turn(diary)
        stopped_at = time.time()
        engine.terminate()
    assert "with a checkpoint" in engine.message
    steps = open_run(run).steps()
    assert_whole(run, len(steps))
    assert steps[resumed].mismatch["lottery/solve"] < 0.05
    assert all(0 < step.useful_share <= 1 for step in steps)
    scored = {(record.version, record.score.suite) for record in open_run(run).evaluations()}
    assert scored >= set(product((0, 2, 4), ("tasks", "tasks:lottery")))

    spans = diary()
    spans["train"] = [
        (start, end, process)
        for start, end, process in spans["train"]
        if not start < killed_at < end and end < stopped_at  # Either ends a turn at once.
    ]
    assert_turns_were_taken(spans)


@pytest.mark.soak
@pytest.mark.sglang
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("lora_rank", [0, 8])
def test_smollm2_takes_turns_with_sglang_on_two_ranks_through_a_killed_server_and_a_killed_rank(
    sampler_options, diary, tmp_path, lora_rank
):
    run = tmp_path / "run"
    settings = f"placement=turns max_lag=2 learner.ranks=2 learner.lora_rank={lora_rank} device=cpu"
    settings += " selfplay.batch_size=2 selfplay.seed_rounds=1 checkpoint.every=2 metrics.port=0"
    settings += " sampler.patience_seconds=20"
    with running(SMALL_RUN, run, *sets(settings), *sampler_options("sglang"), until="step 2") as engine:
        [server] = children(engine, "sglang.launch_server")
        wait_for_a_turn(diary)
        server.kill()
        assert "part=sglang-server-0" in read_until(engine, "restarting")
        read_until(engine, f"step {len(open_run(run).steps()) + 3}")
        wait_for_a_turn(diary)
        children(engine, "engine.learning")[1].kill()
        assert "part=learner" in read_until(engine, "restarting")
        resumed = int(read_until(engine, "resumed").rpartition("=")[2])
        read_until(engine, f"step {resumed + 3}")
        spans = diary()
        engine.terminate()
    assert "with a checkpoint" in engine.message
    steps = open_run(run).steps()
    assert [step.step for step in steps] == list(range(len(steps)))
    assert max(step.max_lag for step in steps) <= 2
    assert (run / "logs/engine.jsonl").read_text().count('"restarting"') == 2

    assert_turns_were_taken(spans)
    assert bool(spans["retract"]) == (not lora_rank)
    for retracted, _, _ in spans["retract"]:
        # The next thing that the server did was to load weights.
        next_load = min(start for start, _, _ in spans["load-began"] if start > retracted)
        assert not [start for start, _, _ in spans["decode"] if retracted < start < next_load]
    print({what: len(spans[what]) for what in ("train", "decode", "pause", "retract", "load")})
