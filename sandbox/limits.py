"""The limits that the sandbox inherits from the shell, which may be too low for it."""

import math
import resource

from sandbox.settings import Settings

UTF8_BYTES = 4  # The most that one character takes.
JOB_FRAMING_BYTES = 1 << 16  # Room for what a job holds besides its program and its input.
WORKER_BYTES = 1 << 29  # Ample for a worker with large modules loaded.
LEAST_DESCRIPTORS = 256
LEAST_PROCESSES = 256


def job_file_bytes(settings: Settings) -> int:
    """The size of a file with a program, an input and an output."""
    return UTF8_BYTES * (2 * settings.source_chars + settings.output_chars) + JOB_FRAMING_BYTES


def low_limits(settings: Settings) -> str:
    """Advice on each limit that could be why a worker fails, or an empty text."""
    wanted = {
        "-n (open files)": (resource.RLIMIT_NOFILE, LEAST_DESCRIPTORS, 1),
        "-u (processes)": (resource.RLIMIT_NPROC, LEAST_PROCESSES, 1),
        "-v (KiB of memory)": (resource.RLIMIT_AS, (settings.memory_mb << 20) + WORKER_BYTES, 1024),
        "-f (KiB of a file)": (resource.RLIMIT_FSIZE, job_file_bytes(settings), 1024),
    }
    advice = []
    for option, (kind, least, unit) in wanted.items():
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY and limit < least:
            advice.append(
                f"ulimit {option} is {limit // unit}: raise it to {math.ceil(least / unit)} or more."
            )
    return " ".join(advice)
