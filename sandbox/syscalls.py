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

from sandbox.guest.walls import memory_file

ALWAYS = (
    *("read", "pread64", "write", "writev", "lseek", "close"),
    *("brk", "mmap", "munmap", "mremap", "mprotect"),
    *("rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "exit", "exit_group"),
    *("clock_gettime", "gettimeofday", "getrandom", "getpid", "gettid"),
)
WITH_FILES = ("fstat", "stat", "newfstatat", "getdents64")
NOT_PLAIN_READING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | os.O_PATH
FUTEX_OPERATION = 0x7F
FUTEX_WAKE = 1


@functools.cache
def compile_filter(files: bool) -> bytes:
    """BPF for this machine. `files` allows opening to read, for when another layer limits what."""
    import pyseccomp as seccomp  # Importing it runs ldconfig, and fails where libseccomp is missing.

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    # The kernel runs a new filter on every call number, in every fork, so a tree loads faster than a list.
    with contextlib.suppress(OSError):  # libseccomp before 2.5.
        rules.set_attr(seccomp.Attr.CTL_OPTIMIZE, 2)
    for name in ALWAYS + (WITH_FILES if files else ()):
        rules.add_rule(seccomp.ALLOW, name)
    rules.add_rule(seccomp.ALLOW, "futex", seccomp.Arg(1, seccomp.MASKED_EQ, FUTEX_OPERATION, FUTEX_WAKE))
    # A timer on the job's own CPU time, so that a harness can limit each of its tests.
    rules.add_rule(seccomp.ALLOW, "setitimer", seccomp.Arg(0, seccomp.EQ, signal.ITIMER_PROF))
    if files:
        rules.add_rule(seccomp.ALLOW, "openat", seccomp.Arg(2, seccomp.MASKED_EQ, NOT_PLAIN_READING, 0))
        rules.add_rule(seccomp.ALLOW, "fcntl", seccomp.Arg(1, seccomp.EQ, fcntl.F_GETFD))
    with os.fdopen(memory_file("filter"), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
