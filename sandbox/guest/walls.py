"""The kernel's walls: namespaces, Landlock, capabilities, resource limits and seccomp."""
# ruff: noqa: PTH103, PTH123

import ctypes
import os
import resource
import struct
from _signal import SIGKILL  # type: ignore[import-not-found]

_libc = ctypes.CDLL(None, use_errno=True)
# os.fork also repairs what other threads may have held. A worker has none, and the repairs copy pages.
fork = ctypes.PyDLL(None).fork

# These numbers are the same on x86-64 and arm64.
CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_REMOUNT = 32
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MNT_DETACH = 2
PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
PR_SET_NO_NEW_PRIVS = 38
SECCOMP_MODE_FILTER = 2
LANDLOCK_CREATE_RULESET = 444
LANDLOCK_ADD_RULE = 445
LANDLOCK_RESTRICT_SELF = 446
LANDLOCK_EVERY_ACCESS = (1 << 13) - 1
LANDLOCK_READ_FILE = 4
LANDLOCK_READ_DIR = 8
LANDLOCK_PATH_BENEATH = 1
CAPABILITY_VERSION_3 = 0x20080522
CAPABILITY_SETS_BYTES = 24
BPF_INSTRUCTION_BYTES = 8
MFD_CLOEXEC = 1

NAMESPACES = CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS
MAX_DESCRIPTORS = 32


def _call(name: str, *arguments: int | str | bytes | None) -> int:
    """Calls the libc function `name`, and raises OSError if it fails."""
    converted = [_to_c(argument) for argument in arguments]
    result: int = getattr(_libc, name)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _to_c(argument: int | str | bytes | None) -> ctypes.c_long | bytes | None:
    if isinstance(argument, int):
        return ctypes.c_long(argument)  # A variadic function would read rubbish in an int's upper half.
    if isinstance(argument, str):
        return os.fsencode(argument)
    return argument


def memory_file(name: str) -> int:
    """The descriptor of a new file in memory. Conda's builds of Python lack os.memfd_create."""
    return _call("memfd_create", name, MFD_CLOEXEC)


def limit_resources(memory_bytes: int, file_bytes: int) -> None:
    """Sets the resource limits. Each fork may allocate `memory_bytes` more than this process holds now."""
    with open("/proc/self/statm") as statm:
        held = int(statm.read().split()[0]) * resource.getpagesize()
    for kind, limit in (
        (resource.RLIMIT_AS, held + memory_bytes),
        (resource.RLIMIT_FSIZE, file_bytes),
        (resource.RLIMIT_NOFILE, MAX_DESCRIPTORS),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (limit, limit))


def enter_namespaces(library: list[str], control: int) -> None:
    """Returns in a new process, PID 1 of a world that holds only `library`. The old one waits for it."""
    maps = {"setgroups": "deny", "uid_map": f"1 {os.geteuid()} 1", "gid_map": f"1 {os.getegid()} 1"}
    _call("unshare", NAMESPACES)
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    _replace_root(library)
    pid = os.fork()
    if pid != 0:
        os.close(0)  # The host learns of a death when the last copy of its socket closes.
        os.close(control)
        os.waitpid(pid, 0)
        os._exit(0)


def _replace_root(library: list[str]) -> None:
    """Swaps the file system for a read-only one that holds only the folders in `library`."""
    root = "/proc"  # It always exists, and covering it hides no library.
    _call("mount", None, "/", None, MS_REC | MS_PRIVATE, None)
    _call("mount", "tmpfs", root, "tmpfs", MS_NOSUID | MS_NODEV, None)
    for folder in library:
        os.makedirs(root + folder, exist_ok=True)
        _call("mount", folder, root + folder, None, MS_BIND | MS_REC, None)
        _make_read_only(root + folder)
    _make_read_only(root)
    os.chdir(root)
    _call("pivot_root", ".", ".")
    _call("umount2", ".", MNT_DETACH)
    os.chdir("/")


def _make_read_only(mount: str) -> None:
    locked = os.statvfs(mount).f_flag & MS_NOEXEC  # A remount in a user namespace may not drop this flag.
    flags = MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV | locked
    _call("mount", None, mount, None, flags, None)


def drop_privileges() -> None:
    """Gives up every capability, the means to gain any, and core dumps."""
    header = struct.pack("Ii", CAPABILITY_VERSION_3, 0)
    no_capabilities = bytes(CAPABILITY_SETS_BYTES)
    _call("capset", header, no_capabilities)
    _call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("prctl", PR_SET_DUMPABLE, 0, 0, 0, 0)  # A core limit of 0 does not stop a crash reporter.


def enter_landlock(library: list[str]) -> None:
    """Leaves only reading, and only in `library`. Seccomp denies what Landlock's first version misses."""
    restricted = struct.pack("Q", LANDLOCK_EVERY_ACCESS)
    ruleset = _call("syscall", LANDLOCK_CREATE_RULESET, restricted, len(restricted), 0)
    for folder in library:
        descriptor = os.open(folder, os.O_PATH)
        rule = struct.pack("=Qi", LANDLOCK_READ_FILE | LANDLOCK_READ_DIR, descriptor)
        _call("syscall", LANDLOCK_ADD_RULE, ruleset, LANDLOCK_PATH_BENEATH, rule, 0)
        os.close(descriptor)
    _call("syscall", LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


class Seal:
    """The last wall, which each fork raises for itself: it dies with the worker, and seccomp is on.

    Given a `loading_bpf`, the filter `bpf` allows no files, and modules are loaded under the other one first.
    """

    def __init__(self, bpf: bytes, loading_bpf: bytes | None) -> None:
        self.buffers: list[ctypes.Array[ctypes.c_char]] = []  # The filters point into these.
        self.die_with_worker = (PR_SET_PDEATHSIG, ctypes.c_long(SIGKILL))
        self.filter = self._prctl_arguments(bpf)
        self.loading_filter = self._prctl_arguments(loading_bpf) if loading_bpf else ()
        self.loads_modules = bool(loading_bpf)
        self.prctl = _libc.prctl
        self.worker = os.getpid()

    def apply(self, modules: list[str]) -> None:
        """Seals the fork that calls it, with those of `modules` loaded that exist.

        If this fails the fork kills itself. No program can do that, so the fault is known to be ours.
        """
        try:
            # The worker may have died before the first of these.
            sealed = self.prctl(*self.die_with_worker) == 0 and os.getppid() == self.worker
            if sealed and modules and self.loads_modules:
                sealed = self.prctl(*self.loading_filter) == 0
                _load(modules if sealed else [])
            sealed = sealed and self.prctl(*self.filter) == 0
        except BaseException:
            sealed = False
        if not sealed:
            os.kill(os.getpid(), SIGKILL)

    def _prctl_arguments(self, bpf: bytes) -> tuple[object, ...]:
        buffer = ctypes.create_string_buffer(bpf)
        self.buffers.append(buffer)
        program = struct.pack("HP", len(bpf) // BPF_INSTRUCTION_BYTES, ctypes.addressof(buffer))
        return PR_SET_SECCOMP, ctypes.c_long(SECCOMP_MODE_FILTER), program


def _load(modules: list[str]) -> None:
    for name in modules:
        try:  # noqa: SIM105
            __import__(name)
        except BaseException:
            pass  # The program's own import will fail.
