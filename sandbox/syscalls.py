"""The seccomp filter: the system calls that a job may make. Every other one fails with EPERM.

Nothing here can block, start or signal a process, make a socket, or change a file other than the job's own
result. So a job is always either computing or waiting for a core.
"""

import contextlib
import errno
import fcntl
import functools
import os
import signal

from sandbox.guest.walls import PR_SET_SECCOMP, memory_file

ALWAYS = (
    *("read", "pread64", "write", "writev", "lseek", "close"),
    *("brk", "mmap", "munmap", "mremap", "mprotect"),
    *("rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "exit", "exit_group"),
    *("clock_gettime", "gettimeofday"),
)
WITH_CHANCE = ("getrandom", "getpid", "gettid")
WITH_FILES = ("fstat", "stat", "newfstatat", "getdents64")
NOT_PLAIN_READING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | os.O_PATH
FUTEX_OPERATION_MASK = 0x7F
FUTEX_WAKE = 1
OPTIMIZE_AS_TREE = 2


@functools.cache
def compile_filter(*, files: bool, chance: bool, more_filters: bool = False) -> bytes:
    """The filter as BPF for this machine.

    `files` lets a job open files to read them. It is for when another layer limits which files. `chance`
    lets it have random bytes and its id. `more_filters` lets it go on to a stricter filter.
    """
    import pyseccomp as seccomp  # Importing it runs ldconfig, and fails where libseccomp is missing.

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    # The kernel runs a new filter on every call number, in every fork, so a tree loads faster than a list.
    with contextlib.suppress(OSError):  # libseccomp before 2.5.
        rules.set_attr(seccomp.Attr.CTL_OPTIMIZE, OPTIMIZE_AS_TREE)
    allowed = [*ALWAYS]
    if files:
        allowed += WITH_FILES
    if chance:
        allowed += WITH_CHANCE
    for name in allowed:
        rules.add_rule(seccomp.ALLOW, name)
    only_waking = seccomp.Arg(1, seccomp.MASKED_EQ, FUTEX_OPERATION_MASK, FUTEX_WAKE)
    rules.add_rule(seccomp.ALLOW, "futex", only_waking)
    # A timer on the job's own CPU time, so that a harness can limit each of its tests.
    rules.add_rule(seccomp.ALLOW, "setitimer", seccomp.Arg(0, seccomp.EQ, signal.ITIMER_PROF))
    if files:
        only_reading = seccomp.Arg(2, seccomp.MASKED_EQ, NOT_PLAIN_READING, 0)
        rules.add_rule(seccomp.ALLOW, "openat", only_reading)
        rules.add_rule(seccomp.ALLOW, "fcntl", seccomp.Arg(1, seccomp.EQ, fcntl.F_GETFD))
    if more_filters:
        rules.add_rule(seccomp.ALLOW, "prctl", seccomp.Arg(0, seccomp.EQ, PR_SET_SECCOMP))
    with os.fdopen(memory_file("filter"), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
