"""The pool: picks the walls that this system allows, hands jobs to workers and reads what comes back."""

import marshal
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from enum import IntEnum
from itertools import product

import msgspec
import trio

from sandbox.guest import protocol
from sandbox.guest.printer import NotData, TooLarge, write
from sandbox.limits import low_limits
from sandbox.reader import read, read_arguments, unix_lines
from sandbox.settings import Settings
from sandbox.syscalls import compile_filter
from sandbox.worker import Ending, Flavour, SandboxError, Walls, Worker

RETRY_PAUSES = (0, 0.1, 1)  # Seconds before each new attempt at a job.
BUSY_INTERPRETERS = 2  # The others are seldom asked for, and get one worker each.
MOST_REQUESTED_MODULES = 32
MODULE_NAME_CHARS = 200
_NEEDS_LIBSECCOMP = "libseccomp is needed (apt-get install libseccomp2):"
_IF_MEMORY_IS_SHORT = "If memory or CPU is short, lower sandbox.workers or sandbox.memory_mb."

# Passes only if a module loads lazily and the filter is in force.
SELF_TEST = """
import os
def f():
    try:
        os.pipe()
    except PermissionError:
        return "é".encode("cp1252")
"""
SELF_TEST_VALUE = b"\xe9"
SELF_TEST_SECONDS = 10


class Status(IntEnum):
    """How a job ended. Each is the program's own doing."""

    OK = protocol.OK
    SYNTAX = protocol.SYNTAX
    NO_FUNCTION = protocol.NO_FUNCTION
    INPUT = protocol.INPUT
    FORBIDDEN = protocol.FORBIDDEN
    ERROR = protocol.ERROR
    NOT_DATA = protocol.NOT_DATA
    TOO_LARGE = protocol.TOO_LARGE
    MEMORY = protocol.MEMORY
    TIMEOUT = protocol.TIMEOUT
    CRASH = protocol.CRASH


class Result(msgspec.Struct, frozen=True):
    """The outcome of a job.

    With Status.OK, `text` is the printed form of `value`. Otherwise it says what went wrong, and is not to be
    trusted, since the job may have written it. `printed` is the standard output of a job that had a `stdin`.
    """

    status: Status
    text: str = ""
    value: object = None
    printed: bytes = b""


class Sandbox:
    """A pool of workers that run untrusted programs, made by `open_sandbox`.

    Any number of tasks may call `run` at once; they are served in order.
    """

    def __init__(self, settings: Settings, walls: Walls) -> None:
        self.settings = settings
        self.layers = walls.layers
        self._walls = walls
        self._slots = trio.Semaphore(settings.slots)
        self._idle: defaultdict[Flavour, list[Worker]] = defaultdict(list)
        self._lone_workers: defaultdict[Flavour, trio.Lock] = defaultdict(trio.Lock)
        self._closed = False

    async def run(
        self,
        program: str,
        arguments: str = "",
        *,
        cpu_seconds: float | None = None,
        interpreter: int = 0,
        gate: bool = True,
        stdin: bytes | None = None,
    ) -> Result:
        """Loads `program` in a fresh process and calls its `f` on `arguments`, the text of an argument list.

        Each `interpreter` number has its own hash seed, addresses and workers. `gate=False` lets the program
        import anything, and have clocks and randomness. Faults of ours are retried, and then raise
        SandboxError.
        """
        if max(len(program), len(arguments)) > self.settings.source_chars:
            await trio.lowlevel.checkpoint()
            return Result(Status.TOO_LARGE, f"source of over {self.settings.source_chars} characters")
        flavour = self._flavour(program + arguments, interpreter, gate)
        cpu_seconds = cpu_seconds or self.settings.cpu_seconds
        turn = self._lone_workers[flavour] if interpreter >= BUSY_INTERPRETERS else nullcontext()
        async with turn, self._slots:
            modules: list[str] = []
            while len(modules) <= MOST_REQUESTED_MODULES:
                job = _encode(program, arguments, modules)
                ending = await self._run_with_retries(flavour, job, stdin, cpu_seconds)
                if ending.code != protocol.NEEDS_MODULE:
                    result = decode(Status(ending.code), ending.written, self.settings.output_chars)
                    return msgspec.structs.replace(result, printed=ending.printed)
                modules.append(ending.written[:MODULE_NAME_CHARS].decode(errors="replace"))
            return Result(Status.ERROR, "ImportError: too many modules that were not loaded ahead")

    def _flavour(self, source: str, interpreter: int, gate: bool) -> Flavour:
        """The leanest worker that will do. Each module that it holds makes its forks slower."""
        imports = "import" in source
        names_extra = any(name.partition(".")[0] in source for name in self.settings.extra_modules)
        return Flavour(interpreter, gate, imports, extra_modules=imports and (names_extra or not gate))

    async def _run_with_retries(
        self, flavour: Flavour, job: bytes, stdin: bytes | None, cpu_seconds: float
    ) -> Ending:
        pauses = iter(RETRY_PAUSES)
        while True:
            try:
                return await self._attempt(flavour, job, stdin, cpu_seconds)
            except OSError as fault:
                pause = next(pauses, None)
                if pause is None:
                    advice = low_limits(self.settings) or _IF_MEMORY_IS_SHORT
                    message = f"a job keeps failing through no fault of its own: {fault}. {advice}"
                    raise SandboxError(message) from fault
            await self._stop_idle(flavour)  # What killed one worker may have killed the idle ones too.
            await trio.sleep(pause)

    async def _attempt(self, flavour: Flavour, job: bytes, stdin: bytes | None, cpu_seconds: float) -> Ending:
        """Runs a job once, on an idle worker or a new one. Raises OSError for a fault of ours."""
        if self._closed:
            raise SandboxError("the sandbox is closed")
        idle = self._idle[flavour]
        worker = idle.pop() if idle else await Worker.start(self.settings, self._walls, flavour)
        try:
            ending = await worker.run(job, stdin, cpu_seconds)
        except BaseException:
            await worker.stop()
            raise
        idle.append(worker)
        if self._closed:
            await self._stop_idle(flavour)
        return ending

    async def _stop_idle(self, flavour: Flavour) -> None:
        while self._idle[flavour]:
            await self._idle[flavour].pop().stop()

    async def _close(self) -> None:
        self._closed = True
        for flavour in list(self._idle):
            await self._stop_idle(flavour)

    async def _self_test(self) -> None:
        """Raises OSError unless a job runs, and is confined, behind these walls."""
        flavour = self._flavour(SELF_TEST, interpreter=0, gate=False)
        job = _encode(SELF_TEST, "", modules=[])
        ending = await self._attempt(flavour, job, stdin=None, cpu_seconds=SELF_TEST_SECONDS)
        result = decode(Status(ending.code), ending.written, self.settings.output_chars)
        if result.value != SELF_TEST_VALUE:
            raise ConnectionError(f"the self-test gave {result.status.name} {result.text}")


def _encode(program: str, arguments: str, modules: list[str]) -> bytes:
    """A job as `guest.job.Runner` reads it."""
    data = read_arguments(program, arguments)
    if data is None:
        return marshal.dumps((program, unix_lines(arguments), None, modules))
    return marshal.dumps((program, data.source, data.classes, modules))


def decode(status: Status, written: bytes, limit: int) -> Result:
    """The result of a job that ended with `status`, whatever bytes it wrote.

    A value is printed anew, so no text of the job's choosing survives.
    """
    text = written.decode(errors="replace")
    if status is not Status.OK:
        return Result(status, text[:limit])
    try:
        if len(text) > limit:
            raise TooLarge(f"over {limit} characters")
        value = read(text)
        return Result(status, write(value, limit), value)
    except TooLarge as error:
        return Result(Status.TOO_LARGE, str(error))
    except NotData as error:
        return Result(Status.NOT_DATA, str(error))


@asynccontextmanager
async def open_sandbox(settings: Settings) -> AsyncIterator[Sandbox]:
    """A sandbox with every layer that works here. Raises SandboxError if those are not enough."""
    box = await _open_strongest(settings)
    try:
        yield box
    finally:
        await box._close()


def _walls_to_try(settings: Settings) -> list[Walls]:
    """Each set of walls that the settings allow, from the strongest down."""
    namespaces = (True, False) if settings.namespaces else (False,)
    landlock = (True, False) if settings.landlock else (False,)
    return [Walls(*choice) for choice in product(namespaces, landlock)]


async def _open_strongest(settings: Settings) -> Sandbox:
    """A sandbox behind the strongest walls that pass the self-test."""
    try:
        compile_filter(files=True, chance=True)
    except (ImportError, RuntimeError, OSError) as error:
        raise SandboxError(f"{low_limits(settings) or _NEEDS_LIBSECCOMP} {error}") from error
    faults = []
    for walls in _walls_to_try(settings):
        box = Sandbox(settings, walls)
        try:
            await box._self_test()
        except OSError as fault:
            faults.append(f"\n  with {', '.join(box.layers)}: {fault}")
            await box._close()
        else:
            return box
    if advice := low_limits(settings):
        raise SandboxError(f"no sandbox can start. {advice} {faults[-1].partition(': ')[2]}")
    raise SandboxError(
        "no sandbox can start. It needs Linux with seccomp filters allowed (as in Docker's default profile), "
        f"/proc mounted, and every module in sandbox.extra_modules installed.{''.join(faults)}"
    )
