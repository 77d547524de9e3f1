"""With the gate off, so that only the kernel stands in the way, under each set of layers."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import sandbox
from sandbox import Status
from sandbox.guest.gate import PURE_MODULES

SECRET = "a secret of the host"
LOOP = "def f():\n    while True: pass"


@pytest.fixture(params=[(True, True), (True, False), (False, True), (False, False)], ids=str)
def settings(request):
    namespaces, landlock = request.param
    return sandbox.Settings(workers=1, namespaces=namespaces, landlock=landlock)


def attempt(box, body, **options):
    return box.run(f"import os, sys, _socket\ndef f():\n    {body}", gate=False, **options)


def descendants(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return children + [below for child in children for below in descendants(child)]


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


async def test_files_network_and_processes_are_out_of_reach(settings, tmp_path):
    file = tmp_path / "file"
    file.write_text(SECRET)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        async with sandbox.open_sandbox(settings) as box:
            for body in (
                f"open({str(file)!r}).read()",
                f"open({str(file)!r}, 'w')",
                f"open({str(tmp_path / 'new')!r}, 'w')",
                f"os.open({str(file)!r}, os.O_RDONLY | os.O_TRUNC)",
                f"os.unlink({str(file)!r})",
                f"os.listdir({str(tmp_path)!r})",
                f"open('/proc/{os.getpid()}/environ').read()",
                f"_socket.socket().connect({listener.getsockname()})",
                "os.fork()",
                "os.execv(sys.executable, ['python', '-V'])",
                f"os.kill({os.getpid()}, 0)",
                "os.kill(os.getpid(), 0)",
                "os.setsid()",
            ):
                result = await attempt(box, body)
                assert result.text.startswith(("PermissionError", "FileNotFoundError")), body
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert file.read_text() == SECRET
    assert not (tmp_path / "new").exists()


async def test_nothing_comes_from_the_host_or_an_earlier_job(settings, monkeypatch):
    monkeypatch.setenv("SANDBOX_TEST", SECRET)
    async with sandbox.open_sandbox(settings) as box:
        assert (
            await attempt(box, "import posix; return [dict(os.environ), b'SANDBOX_TEST' in posix.environ]")
        ).value == [{}, False]
        scribble = """os.left = 1
    for descriptor in range(32):
        try: os.write(descriptor, b"?left")
        except OSError: pass"""
        assert (await attempt(box, scribble + "\n    os._exit(0)")).status is Status.NOT_DATA
        assert (await attempt(box, "return hasattr(os, 'left')")).value is False


async def test_a_job_cannot_pose_as_a_fault_of_ours_or_block(settings):
    async with sandbox.open_sandbox(settings) as box:
        assert (await attempt(box, "os._exit(255)")).status is Status.CRASH
        assert (await attempt(box, "os._exit(0)")).status is Status.NOT_DATA
        assert (await attempt(box, "import time; time.sleep(99)")).status is Status.ERROR
        deadlock = "import _thread; lock = _thread.allocate_lock(); lock.acquire(); lock.acquire()"
        assert (await attempt(box, deadlock, cpu_seconds=0.2)).status in (Status.CRASH, Status.TIMEOUT)


async def test_lazy_modules_load(settings):
    async with sandbox.open_sandbox(settings) as box:
        lean = "def f(): return ['é'.encode(c) for c in ('utf-16', 'gbk', 'idna')] and '\\N{DIGIT ONE}'"
        assert (await box.run(lean)).value == "1"
        for program in (
            "def f(): return divmod(7**40000, 3**20000) and 1",
            "import difflib\ndef f(): return list(difflib.unified_diff(['a'], ['b'])) and 1",
            "lazy import heapq\ndef f(): return heapq.nsmallest(1, [2, 1])[0]",
        ):
            assert (await box.run(program)).value == 1, program
        assert (await box.run("import math\nlazy import os\ndef f(): return 1")).status is Status.FORBIDDEN
        imports = ", ".join(PURE_MODULES)
        assert (await box.run(f"import {imports}\ndef f(): return statistics.mean([1, 3])")).value == 2


async def test_no_process_outlives_a_cancelled_job(settings):
    before = descendants(os.getpid())
    async with sandbox.open_sandbox(settings) as box:
        with trio.move_on_after(0.2) as scope:
            await box.run(LOOP)
        assert scope.cancelled_caught
        assert (await box.run("def f(): return 1")).value == 1
    assert descendants(os.getpid()) == before


async def test_killed_workers_are_replaced_and_the_job_runs_again(settings):
    before = descendants(os.getpid())
    async with sandbox.open_sandbox(settings) as box:
        await box.run("def f(): return 1")
        for pid in set(descendants(os.getpid())) - set(before):
            os.kill(pid, signal.SIGKILL)
        assert (await box.run("def f(): return 2")).value == 2


async def test_no_process_outlives_a_killed_host(settings):
    script = f"""
import sandbox, trio
from sandbox import Settings
async def main():
    async with sandbox.open_sandbox({settings!r}) as box:
        await box.run("def f(): return 1")
        print(flush=True)
        await box.run({LOOP!r}, cpu_seconds=60)
trio.run(main)"""
    host = await trio.lowlevel.open_process([sys.executable, "-c", script], stdout=subprocess.PIPE)
    await host.stdout.receive_some()
    await trio.sleep(0.1)
    family = descendants(host.pid)
    host.kill()
    await host.wait()
    assert family
    with trio.fail_after(10):
        while any(map(running, family)):  # noqa: ASYNC110
            await trio.sleep(0.02)


async def test_extra_modules():
    async with sandbox.open_sandbox(sandbox.Settings(extra_modules=("numpy",))) as box:
        assert (await box.run("import numpy as np\ndef f(): return int(np.arange(4).sum())")).value == 6
    with pytest.raises(sandbox.SandboxError, match="no_such_module"):
        async with sandbox.open_sandbox(sandbox.Settings(extra_modules=("no_such_module",))):
            pass
