"""A worker: loads modules, walls itself in, then forks once for each job and times the fork."""
# ruff: noqa: PTH112, PTH208

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import os
import sys
import time

from . import protocol, walls
from .chance import ChanceGuard
from .gate import COMMON_MODULES, PURE_MODULES
from .job import Runner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

TICK_SECONDS = 0.02  # How often a running job's CPU time is checked.
MAX_PLAN_BYTES = 1 << 16
DESCRIPTOR_BYTES = 4
MOST_DESCRIPTORS = 3  # the job file, and the standard input and output
STANDARD_STREAMS = (0, 1, 2)
SMALL_BLOCK_SIZES = range(1, 480, 16)  # They step through the size classes of Python's allocator.
BLOCKS_PER_SIZE = 64
CPUCLOCK_SCHED = 2
CHILD_ENDED = (_signal.SIGCHLD,)
OUTSIDE_KILLS = (_signal.SIGKILL, _signal.SIGTERM, _signal.SIGHUP)
# What Python and the pure modules import only once they need it.
LOADED_ON_DEMAND = (
    *("annotationlib", "inspect", "opcode", "pprint", "string.templatelib", "tokenize", "warnings"),
    *("weakref", "_ast_unparse", "_colorize", "_pylong", "_sha2", "_strptime"),
)


def main() -> NoReturn:
    """Sets up by the plan that the host sends, then serves jobs. Standard input is the host's socket."""
    host = _socket.socket(fileno=os.dup(0))
    plan = marshal.loads(host.recv(MAX_PLAN_BYTES))
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)  # It stays ignored if the host ignores it.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, CHILD_ENDED)
    chance = ChanceGuard()
    packages = [name for name in plan["preloaded_extras"] if _is_third_party(name)]
    if plan["gated"]:
        chance.install(needs_native_datetime=bool(packages))
    library = _load_modules(plan)
    chance.trusted += tuple(_source_of(name) for name in packages)
    os.environ.clear()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    null = os.open(os.devnull, os.O_RDWR)
    runner = Runner(plan, chance)
    # The heap stays shuffled only while these are held.
    held_blocks = _shuffle_heap(plan["interpreter"])  # noqa: F841

    _raise_walls(plan, library, host)
    seal = walls.Seal(plan["filter"], plan["loading_filter"])

    for stream in STANDARD_STREAMS:
        os.dup2(null, stream)
    os.close(null)
    gc.freeze()  # A collection in a fork would otherwise copy every page that holds an object.
    host.send(protocol.READY)
    _serve(host, seal, runner)


def _raise_walls(plan: dict[str, Any], library: list[str], host: _socket.socket) -> None:
    """Raises the walls that every fork inherits. Seccomp is left to each fork."""
    walls.limit_resources(memory_bytes=plan["memory_bytes"], file_bytes=plan["job_file_bytes"])
    if plan["namespaces"]:
        walls.enter_namespaces(library, control=host.fileno())
    walls.drop_privileges()
    if plan["landlock"]:
        walls.enter_landlock(library)


def _load_modules(plan: dict[str, Any]) -> list[str]:
    """Imports ahead of the walls, and returns the folders that later imports may need."""
    standard_path = [folder for folder in sys.path if os.path.isdir(folder)]
    names = [*COMMON_MODULES, "opcode"] if plan["preload"] else []
    if not plan["files"]:
        names += [*PURE_MODULES, *LOADED_ON_DEMAND]
        _load_codecs()
    for name in names:
        __import__(name)
    sys.path += plan["path"]
    for name in plan["preloaded_extras"]:
        __import__(name)
    sys.path[:] = standard_path
    sys.dont_write_bytecode = True
    return _library_folders(standard_path)


def _is_third_party(module: str) -> bool:
    return module.partition(".")[0] not in sys.stdlib_module_names


def _source_of(module: str) -> str:
    """The folder of a loaded module's package, or its file if it has none."""
    package = sys.modules[module.partition(".")[0]]
    return next(iter(vars(package).get("__path__", ())), None) or str(package.__file__)


def _library_folders(standard_path: list[str]) -> list[str]:
    """The folders of the standard library and of the loaded packages, less those inside another."""
    folders = set(standard_path)
    packages = [module for name, module in sys.modules.items() if "." not in name and name != __package__]
    for package in filter(None, packages):
        folders.update(vars(package).get("__path__", ()))
    outermost = []
    for folder in sorted(folders):
        if not any(folder.startswith(outer + "/") for outer in folders):
            outermost.append(folder)
    return outermost


def _load_codecs() -> None:
    import codecs
    import contextlib
    import encodings

    for file in os.listdir(encodings.__path__[0]):
        with contextlib.suppress(LookupError):
            codecs.lookup(file.removesuffix(".py"))


def _shuffle_heap(interpreter: int) -> list[bytes]:
    """Leaves holes in the heap, in an order that depends on the hash seed. Returns the blocks between them.

    Address randomisation moves whole pages. This varies the low bits, which order a set of objects.
    """
    if interpreter == 0:
        return []
    blocks: list[bytes] = []
    for size in SMALL_BLOCK_SIZES:
        blocks.extend(bytes(size) for _ in range(BLOCKS_PER_SIZE))
    order = sorted(range(len(blocks)), key=lambda index: hash(str(index)))
    shuffled = [blocks[index] for index in order]
    del blocks
    del shuffled[::2]
    return shuffled


def _serve(host: _socket.socket, seal: walls.Seal, runner: Runner) -> NoReturn:
    """Runs each job in a fork and replies with its exit code, until the host hangs up."""
    control = host.fileno()
    ancillary_bytes = _socket.CMSG_SPACE(MOST_DESCRIPTORS * DESCRIPTOR_BYTES)
    while True:
        order, ancillary, _, _ = host.recvmsg(protocol.ORDER.size, ancillary_bytes)
        if not order:
            os._exit(0)
        cpu_seconds, length = protocol.ORDER.unpack(order)
        _, _, packed = ancillary[0]
        job_file, *streams = memoryview(packed).cast("i")
        pid = walls.fork()
        if pid < 0:
            os._exit(1)  # The host starts another worker and tries again.
        if pid == 0:
            try:
                os.close(control)
                for standard, descriptor in enumerate(streams):
                    os.dup2(descriptor, standard)
                runner.run(seal, job_file, length)
            finally:
                os._exit(protocol.CRASH)
        code = _supervise(pid, cpu_seconds, host)
        for descriptor in (job_file, *streams):
            os.close(descriptor)
        host.send(code.to_bytes())


def _supervise(pid: int, cpu_seconds: float, host: _socket.socket) -> int:
    """Waits for a fork to end, or ends it, and returns the code for the host.

    Seccomp lets no job block, so one that is slow by the clock is starved.
    """
    deadline = time.monotonic() + protocol.wall_clock_limit(cpu_seconds)
    while True:
        _signal.sigtimedwait(CHILD_ENDED, TICK_SECONDS)
        ended, status, usage = os.wait4(pid, os.WNOHANG)
        if ended:
            break
        cpu_clock = (~pid << 3) | CPUCLOCK_SCHED  # As clock_getcpuclockid(pid).
        out_of_cpu = time.clock_gettime(cpu_clock) > cpu_seconds
        if out_of_cpu or time.monotonic() > deadline or _hung_up(host):
            os.kill(pid, _signal.SIGKILL)
            os.waitpid(pid, 0)
            return protocol.TIMEOUT if out_of_cpu else protocol.LOST
    if usage.ru_utime + usage.ru_stime > cpu_seconds:
        return protocol.TIMEOUT
    code = os.waitstatus_to_exitcode(status)
    if -code in OUTSIDE_KILLS:  # A negative code is the signal that ended the fork.
        return protocol.LOST
    return code if 0 <= code < protocol.CRASH else protocol.CRASH


def _hung_up(host: _socket.socket) -> bool:
    try:
        return not host.recv(1, _socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
