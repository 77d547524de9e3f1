"""A worker: loads modules, walls itself in, then forks once for each job and times the fork."""
# ruff: noqa: PTH112, PTH208

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import os
import sys
import time

from . import protocol, walls
from .gate import COMMON_MODULES, PURE_MODULES
from .job import Runner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

TICK_SECONDS = 0.02
CHILD_ENDED = (_signal.SIGCHLD,)


def main() -> NoReturn:
    host = _socket.socket(fileno=os.dup(0))
    plan = marshal.loads(host.recv(1 << 16))
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)  # It stays ignored if the host ignores it.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, CHILD_ENDED)
    library = _load_modules(plan)
    os.environ.clear()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    null = os.open(os.devnull, os.O_RDWR)
    runner = Runner(plan["extra_modules"], plan["output_chars"])
    litter = _shuffle_heap(plan["interpreter"])  # noqa: F841

    walls.limit_resources(plan["memory_bytes"], plan["slate_bytes"])
    if plan["namespaces"]:
        walls.enter_namespaces(library, host.fileno())
    walls.drop_privileges()
    if plan["landlock"]:
        walls.enter_landlock(library)
    seal = walls.Seal(plan["filter"])

    for standard in range(3):
        os.dup2(null, standard)
    os.close(null)
    gc.freeze()  # A collection in a fork would otherwise copy every page that holds an object.
    host.send(protocol.READY)
    _serve(host, seal, runner)


def _load_modules(plan: dict[str, Any]) -> list[str]:
    """Imports ahead of the walls, and returns the folders that later imports may need."""
    standard = [folder for folder in sys.path if os.path.isdir(folder)]
    names = [*COMMON_MODULES, "opcode"] if plan["preload"] else []
    if not plan["files"]:
        names += [*PURE_MODULES, "opcode", "warnings", "pprint", "weakref", "_strptime"]
        _load_codecs()
    for name in names:
        __import__(name)
    sys.path += plan["path"]
    for name in plan["extra_modules"] if plan["preload"] else ():
        __import__(name)
    sys.path[:] = standard
    sys.dont_write_bytecode = True
    packages = [module for name, module in sys.modules.items() if "." not in name and name != __package__]
    folders = {*standard, *(folder for module in packages for folder in vars(module).get("__path__", ()))}
    return sorted(inner for inner in folders if not any(inner.startswith(outer + "/") for outer in folders))


def _load_codecs() -> None:
    import codecs
    import contextlib
    import encodings

    for file in os.listdir(encodings.__path__[0]):
        with contextlib.suppress(LookupError):
            codecs.lookup(file.removesuffix(".py"))


def _shuffle_heap(interpreter: int) -> list[bytes]:
    """Address randomisation moves whole pages. This varies the low bits, which order a set of objects."""
    if not interpreter:
        return []
    blocks = [bytes(size) for size in range(1, 480, 16) for _ in range(64)]
    order = sorted(range(len(blocks)), key=lambda index: hash(str(index)))
    litter = [blocks[index] for index in order]
    del blocks, litter[::2]
    return litter


def _serve(host: _socket.socket, seal: walls.Seal, runner: Runner) -> NoReturn:
    control = host.fileno()
    room = _socket.CMSG_SPACE(4)
    while True:
        order, rights, _, _ = host.recvmsg(protocol.ORDER.size, room)
        if not order:
            os._exit(0)
        cpu_seconds, length = protocol.ORDER.unpack(order)
        slate = int.from_bytes(rights[0][2], sys.byteorder)
        if (pid := walls.fork()) < 0:
            os._exit(1)  # The host starts another worker and tries again.
        if not pid:
            try:
                os.close(control)
                seal.close()
                runner.run(slate, length)
            finally:
                os._exit(protocol.CRASH)
        code = _supervise(pid, cpu_seconds, host)
        os.close(slate)
        host.send(code.to_bytes())


def _supervise(pid: int, cpu_seconds: float, host: _socket.socket) -> int:
    """Waits for a fork to end, or ends it. Seccomp lets no job block, so one that is slow is starved."""
    deadline = time.monotonic() + protocol.patience(cpu_seconds)
    while True:
        _signal.sigtimedwait(CHILD_ENDED, TICK_SECONDS)
        ended, status, usage = os.wait4(pid, os.WNOHANG)
        if ended:
            break
        spent = time.clock_gettime(~pid << 3 | 2) > cpu_seconds  # As clock_getcpuclockid(pid).
        if spent or time.monotonic() > deadline or _hung_up(host):
            os.kill(pid, _signal.SIGKILL)
            os.waitpid(pid, 0)
            return protocol.TIMEOUT if spent else protocol.LOST
    if usage.ru_utime + usage.ru_stime > cpu_seconds:
        return protocol.TIMEOUT
    code = os.waitstatus_to_exitcode(status)
    if -code in (_signal.SIGKILL, _signal.SIGTERM, _signal.SIGHUP):
        return protocol.LOST
    return code if 0 <= code < protocol.CRASH else protocol.CRASH


def _hung_up(host: _socket.socket) -> bool:
    try:
        return not host.recv(1, _socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
