"""The host's handle on one worker process."""

import array
import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple, Self

import trio

from sandbox.guest import protocol
from sandbox.guest.walls import memory_file
from sandbox.settings import Settings
from sandbox.syscalls import compile_filter

START_SECONDS = 120
STOP_SECONDS = 2
UTF8_BYTES = 4
BOOT = "import sys; sys.path.append(sys.argv.pop()); from guest.serve import main; sys.path.pop(); main()"


class SandboxError(Exception):
    """The sandbox cannot do its work. It never stands for something that a program did."""


class Walls(NamedTuple):
    """The optional layers. With neither, seccomp denies all access to files."""

    namespaces: bool
    landlock: bool

    @property
    def layers(self) -> tuple[str, ...]:
        files = [name for name, used in zip(self._fields, self, strict=True) if used] or ["no-files"]
        return (*files, "seccomp", "rlimits")


class Flavour(NamedTuple):
    """Workers of one flavour are interchangeable."""

    interpreter: int
    preload: bool


class Worker:
    """Runs one job at a time. After any exception, cancellation included, it is fit only for `stop`."""

    def __init__(self, process: trio.Process, control: socket.socket, settings: Settings) -> None:
        self._process = process
        self._control = control
        self._output_bytes = UTF8_BYTES * settings.output_chars

    @classmethod
    async def start(cls, settings: Settings, walls: Walls, flavour: Flavour) -> Self:
        with contextlib.ExitStack() as until_ready, os.fdopen(memory_file("stderr"), "rb") as stderr:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            until_ready.enter_context(ours).setblocking(False)
            with theirs:
                ours.send(_plan(settings, walls, flavour))
                process = await trio.lowlevel.open_process(
                    [sys.executable, "-S", "-P", "-X", "utf8", "-c", BOOT, str(Path(__file__).parent)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                    env=_environment(flavour),
                    cwd="/",
                    start_new_session=True,
                )
            worker = cls(process, ours, settings)
            try:
                await worker._receive(START_SECONDS)
            except BaseException as error:
                await worker.stop()
                if isinstance(error, OSError):
                    stderr.seek(0)
                    last_words = stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise ConnectionError(last_words or error) from None
                raise
            until_ready.pop_all()
            return worker

    async def run(self, job: bytes, cpu_seconds: float) -> tuple[int, bytes]:
        """The job's exit code and what it wrote. Raises OSError for a fault of ours."""
        slate = memory_file("slate")
        try:
            os.write(slate, job)
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [slate]))
            self._control.sendmsg([protocol.ORDER.pack(cpu_seconds, len(job))], [rights], socket.MSG_NOSIGNAL)
            [code] = await self._receive(2 * protocol.patience(cpu_seconds))
            if code == protocol.LOST:
                raise ConnectionError("the job was starved of CPU, or killed from outside")
            return code, os.pread(slate, self._output_bytes + 1, len(job))
        finally:
            os.close(slate)

    async def stop(self) -> None:
        """Returns once the process has gone. Hanging up lets it reap its own children first."""
        self._control.close()
        with trio.move_on_after(STOP_SECONDS, shield=True):
            await self._process.wait()
            return
        with trio.CancelScope(shield=True), contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
            await self._process.wait()

    async def _receive(self, seconds: float) -> bytes:
        with trio.move_on_after(seconds):
            await trio.lowlevel.wait_readable(self._control)
            if message := self._control.recv(len(protocol.READY)):
                return message
            raise ConnectionError("the worker died")
        raise TimeoutError(f"the worker was silent for {seconds:.0f} s")


def _plan(settings: Settings, walls: Walls, flavour: Flavour) -> bytes:
    plan = {
        **walls._asdict(),
        **flavour._asdict(),
        "files": any(walls),
        "filter": compile_filter(any(walls)),
        "extra_modules": tuple(settings.extra_modules),
        "path": [str(Path(entry).absolute()) for entry in sys.path] if settings.extra_modules else [],
        "memory_bytes": settings.memory_mb << 20,
        "output_chars": settings.output_chars,
        "slate_bytes": UTF8_BYTES * (2 * settings.source_chars + settings.output_chars) + 64,
    }
    return marshal.dumps(plan)


def _environment(flavour: Flavour) -> dict[str, str]:
    """Only what the interpreter needs to start. The worker clears even this."""
    return {
        **{name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ},
        "PYTHONHASHSEED": str(1 + flavour.interpreter),
        "LD_BIND_NOW": "1",  # Or each fork resolves the same symbols again.
        "OMP_NUM_THREADS": "1",  # A process with threads can neither enter namespaces nor fork safely.
        "OPENBLAS_NUM_THREADS": "1",
    }
