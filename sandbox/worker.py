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
from typing import BinaryIO, NamedTuple, Self

import trio

from sandbox.guest import protocol
from sandbox.guest.walls import memory_file
from sandbox.limits import UTF8_BYTES, job_file_bytes
from sandbox.settings import Settings
from sandbox.syscalls import compile_filter

START_SECONDS = 120
STOP_SECONDS = 2
# The path holds this package's folder only while `guest` is imported.
BOOT = "import sys; sys.path.append(sys.argv.pop()); from guest.serve import main; sys.path.pop(); main()"
# Runs a command with a stack as large as its memory. Python reads that limit only as it starts.
WITH_LARGE_STACK = ("/bin/sh", "-c", 'ulimit -s "$(ulimit -H -s)"; exec "$@"', "sh")


class SandboxError(Exception):
    """The sandbox cannot do its work. It never stands for something that a program did."""


class Walls(NamedTuple):
    """The optional layers. With neither, seccomp denies all access to files."""

    namespaces: bool
    landlock: bool

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of all the layers in force."""
        optional = []
        if self.namespaces:
            optional.append("namespaces")
        if self.landlock:
            optional.append("landlock")
        if not optional:
            optional.append("no-files")
        return (*optional, "seccomp", "rlimits")


class Flavour(NamedTuple):
    """How a worker was started. Workers of one flavour are interchangeable."""

    interpreter: int  # Picks the hash seed and the heap layout.
    gated: bool  # Whether its programs are held to the import rules, and kept from clocks and randomness.
    common_modules: bool  # Whether these are imported ahead,
    extra_modules: bool  # and these.


class Ending(NamedTuple):
    """A job's exit code, the result that it wrote, and its standard output."""

    code: int
    written: bytes
    printed: bytes


class Worker:
    """Runs one job at a time. After any exception, cancellation included, it is fit only for `stop`."""

    def __init__(self, process: trio.Process, control: socket.socket, settings: Settings) -> None:
        self._process = process
        self._control = control
        self._output_bytes = UTF8_BYTES * settings.output_chars

    @classmethod
    async def start(cls, settings: Settings, walls: Walls, flavour: Flavour) -> Self:
        """Starts a worker and waits until it is ready. Raises OSError if it cannot start."""
        with contextlib.ExitStack() as until_ready, os.fdopen(memory_file("stderr"), "rb") as stderr:
            host_end, worker_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            until_ready.enter_context(host_end)
            host_end.setblocking(False)
            with worker_end:
                host_end.send(_plan(settings, walls, flavour))
                process = await _spawn(flavour, control=worker_end, stderr=stderr)
            worker = cls(process, host_end, settings)
            try:
                await worker._receive(START_SECONDS)
            except BaseException as error:
                await worker.stop()
                if isinstance(error, OSError):
                    raise ConnectionError(_last_line(stderr) or error) from None
                raise
            until_ready.pop_all()
            return worker

    async def run(self, job: bytes, stdin: bytes | None, cpu_seconds: float) -> Ending:
        """Runs a job. Given a `stdin`, it has a standard output too. Raises OSError for a fault of ours."""
        with contextlib.ExitStack() as stack:
            job_file = _file_of(job, stack)
            streams = [] if stdin is None else [_file_of(stdin, stack), _file_of(b"", stack)]
            if streams:
                os.lseek(streams[0], 0, os.SEEK_SET)
            order = protocol.ORDER.pack(cpu_seconds, len(job))
            descriptor = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [job_file, *streams]))
            self._control.sendmsg([order], [descriptor], socket.MSG_NOSIGNAL)
            [code] = await self._receive(2 * protocol.wall_clock_limit(cpu_seconds))
            if code == protocol.LOST:
                raise ConnectionError("the job was starved of CPU, or killed from outside")
            # The result follows the job. One byte more than the limit shows that it is too long.
            written = os.pread(job_file, self._output_bytes + 1, len(job))
            printed = os.pread(streams[1], self._output_bytes, 0) if streams else b""
            return Ending(code, written, printed)

    async def stop(self) -> None:
        """Ends the process and waits for it. Hanging up first lets it reap its own children."""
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
            message = self._control.recv(len(protocol.READY))  # No message is longer.
            if not message:
                raise ConnectionError("the worker died")
            return message
        raise TimeoutError(f"the worker was silent for {seconds:.0f} s")


def _file_of(content: bytes, stack: contextlib.ExitStack) -> int:
    """The descriptor of a new file in memory, which `stack` closes."""
    descriptor = memory_file("job")
    stack.callback(os.close, descriptor)
    os.write(descriptor, content)
    return descriptor


async def _spawn(flavour: Flavour, control: socket.socket, stderr: BinaryIO) -> trio.Process:
    """Starts an interpreter that runs `guest.serve`, with `control` as its standard input."""
    command = [sys.executable, "-S", "-P", "-X", "utf8", "-c", BOOT, str(Path(__file__).parent)]
    if not flavour.gated:  # No thread can start, so a program cannot get a large stack from one.
        command = [*WITH_LARGE_STACK, *command]
    return await trio.lowlevel.open_process(
        command,
        stdin=control.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        env=_environment(flavour),
        cwd="/",
        start_new_session=True,
    )


def _last_line(file: BinaryIO) -> str:
    file.seek(0)
    text = file.read().decode(errors="replace")
    return text.strip().rpartition("\n")[2]


def _plan(settings: Settings, walls: Walls, flavour: Flavour) -> bytes:
    """The host's first message, which tells a worker how to set itself up."""
    files = walls.namespaces or walls.landlock
    chance = not flavour.gated
    # Landlock does not hide what exists. With it alone, a gated job has files until its program starts.
    loads_first = flavour.gated and walls.landlock and not walls.namespaces
    loading_filter = compile_filter(files=True, chance=chance, more_filters=True) if loads_first else None
    plan = {
        "namespaces": walls.namespaces,
        "landlock": walls.landlock,
        "interpreter": flavour.interpreter,
        "gated": flavour.gated,
        "preload": flavour.common_modules,
        "files": files,
        "filter": compile_filter(files=files and not loads_first, chance=chance),
        "loading_filter": loading_filter,
        "preloaded_extras": tuple(settings.extra_modules) if flavour.extra_modules else (),
        "extra_modules": tuple(settings.extra_modules),
        "path": [str(Path(entry).absolute()) for entry in sys.path] if settings.extra_modules else [],
        "memory_bytes": settings.memory_mb << 20,
        "output_chars": settings.output_chars,
        "job_file_bytes": job_file_bytes(settings),
    }
    return marshal.dumps(plan)


def _environment(flavour: Flavour) -> dict[str, str]:
    """A worker's environment: only what the interpreter needs to start. The worker clears even this."""
    inherited = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
    return {
        **inherited,
        "PYTHONHASHSEED": str(1 + flavour.interpreter),
        "PYTHON_CPU_COUNT": "1",  # A job may not ask the kernel.
        "LD_BIND_NOW": "1",  # Or each fork resolves the same symbols again.
        "OMP_NUM_THREADS": "1",  # A process with threads can neither enter namespaces nor fork safely.
        "OPENBLAS_NUM_THREADS": "1",
    }
