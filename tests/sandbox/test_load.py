"""Under load and over time: the same verdicts, and nothing that grows."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import trio

import sandbox
from engine.support.concurrency import background, each
from sandbox import Status

LOOP = "def f():\n    while True: pass"


def test_verdicts_are_the_same_with_the_cores_8x_oversubscribed(azr, tmp_path):
    cases = (Path(__file__).parents[1] / "selfplay/verifier.jsonl").read_text().splitlines()
    # It takes a sixth of its limit in CPU time, and so several times the limit by the clock.
    slow = '{"kind": "deduction", "program": "def f(n): return sum(range(n))", "input": "1_000_000"}'
    (tmp_path / "cases.jsonl").write_text("\n".join([*cases, slow]))
    command = ("check", "cases.jsonl", "--set", "sandbox.cpu_seconds=0.3")
    idle = azr(*command).stdout
    spin = ["sh", "-c", "while :; do :; done"]
    hogs = [subprocess.Popen(spin, start_new_session=True) for _ in range(8 * sandbox.usable_cores())]
    try:
        assert azr(*command).stdout == idle
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert "499999500000" in idle


async def test_a_looping_program_holds_one_slot():
    settings = sandbox.Settings(workers=2, cpu_seconds=60)
    async with sandbox.open_sandbox(settings) as box, background(lambda: box.run(LOOP)) as nursery:
        assert {result.value for result in await each(box.run, ["def f(): return 1"] * 50)} == {1}
        assert len(nursery.child_tasks) == 1


async def test_a_job_that_is_killed_from_outside_runs_again():
    async def kill_the_job(workers):
        while not (jobs := set(psutil.Process().children(recursive=True)) - workers):  # noqa: ASYNC110
            await trio.sleep(0.01)
        os.kill(jobs.pop().pid, signal.SIGKILL)

    async with sandbox.open_sandbox(sandbox.Settings(workers=1, cpu_seconds=0.5)) as box:
        await box.run("def f(): return 1")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(kill_the_job, set(psutil.Process().children(recursive=True)))
            assert (await box.run(LOOP)).status is Status.TIMEOUT


@pytest.mark.parametrize("jobs", [2000, pytest.param(200_000, marks=pytest.mark.soak)])
async def test_memory_and_descriptors_stay_flat(jobs):
    def usage():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        descriptors = psutil.Process().num_fds() if os.geteuid() else sum(p.num_fds() for p in family)
        return sum(p.memory_info().rss for p in family) / 2**20, descriptors, len(family)

    bodies = ["return [{0}] * 99", "raise ValueError({0})", "import math; return {0}", "return open({0})"]
    samples = []
    async with sandbox.open_sandbox(sandbox.Settings(workers=2)) as box:
        for first in range(0, jobs, 500):
            numbers = range(first, first + 500)
            results = await each(box.run, ["def f(): " + bodies[n // 10 % 4].format(n) for n in numbers])
            assert {result.status for result in results} == {Status.OK, Status.ERROR, Status.FORBIDDEN}
            samples.append(usage())
    early, late = samples[1], samples[-1]
    print(f"MiB, descriptors and processes: {early} early, {late} late", file=sys.stderr)
    assert late[0] < early[0] + 4
    assert late[1:] == early[1:]
