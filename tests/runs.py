"""Real runs of a tiny model, and a kind of task that even it can propose."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from zlib import crc32

import psutil

from azr import Form, Kind, Reward, Task, open_run
from engine.selfplay.kinds.deduction import DEDUCTION
from engine.store.database import select


def _draw(text, _):
    number = crc32(text.encode()) % 60
    return Task(f"def f(x):\n    return x // {number % 6}  # lot {number}", (str(number),))


LOTTERY = Kind(
    name="lottery",
    propose={"compact": Form("{{ references[0].program }}", _draw, ("\n",))},
    solve={"compact": Form("{{ task.program }}", lambda text, _: str(crc32(text.encode()) % 12), ("\n",))},
    grade=DEDUCTION.grade,
)


async def measured(kind, role, episode, rollout, reward):
    """A reward that runs a program of its own, and reports what came out."""
    [length] = await episode.judge.outputs("def f(text): return len(text)", [repr(rollout.text)])
    return Reward(reward, {"characters": int(length)})


CONFIG = """
model = "{model}"
steps = 4
max_lag = 1
device = "cpu"
[selfplay]
kinds = ["tests.runs:LOTTERY"]
style = "compact"
batch_size = 6
probes = 4
max_prompt_tokens = 128
max_response_tokens = 4
buffer_size = 16
seed_rounds = 1
[learner]
learning_rate = 1e-4
recompute = false
[checkpoint]
every = 2
[metrics]
port = 0
"""


def sets(settings):
    return [f"--set={setting}" for setting in settings.split()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


@contextmanager
def running(config, folder, *options, until="step 0"):
    """A run that has printed `until`. On leaving, it has ended and none of its processes is left."""
    command = [sys.executable, "-m", "engine", "train", config, "--run-dir", folder, "--set", "steps=9999"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, *options], start_new_session=True, **pipes) as engine:
        try:
            engine.family = []
            engine.line = read_until(engine, until)
            yield engine
            engine.message = engine.communicate(timeout=200)[1]
        finally:
            engine.kill()
    deadline = time.monotonic() + 20
    while left := [process for process in engine.family if alive(process)]:
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


def read_until(engine, words):
    line = next((line for line in engine.stdout if words in line), None)
    assert line, engine.stderr.read()
    engine.family += family(engine)
    return line


def family(engine):
    return psutil.Process(engine.pid).children(recursive=True)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def children(engine, module):
    own = [process for process in psutil.Process(engine.pid).children() if alive(process)]
    return [p for p in own if module in p.cmdline() and Path(p.cmdline()[0]).name != "sh"]


def assert_whole(run, steps):
    """Every step is there once, in full and within the lag, and a task is new only while no buffer has it."""
    summaries = open_run(run).steps()
    assert [summary.step for summary in summaries] == list(range(steps))
    assert {summary.max_lag for summary in summaries} <= {0, 1}
    trained = select(run, "SELECT count(*) AS n FROM rollouts WHERE reward NOT NULL GROUP BY step, role")
    assert [row["n"] for row in trained] == [6] * 2 * steps
    size = len(select(run, "SELECT 1 FROM tasks WHERE step < 0"))
    for summary in summaries:
        size = min(16, size + summary.new_tasks["lottery"])
        assert summary.buffer_size["lottery"] == size
