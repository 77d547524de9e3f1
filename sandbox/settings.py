"""What a user of the sandbox can set."""

import math
import os
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

MAX_AUTOMATIC_WORKERS = 16  # One event loop cannot keep more than this busy with short jobs.


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Limits on each job, and the size of the pool."""

    workers: Annotated[
        int, Meta(ge=0, description="Jobs that run at once; 0: the usable cores, up to 16.")
    ] = 0
    cpu_seconds: Annotated[
        float, Meta(gt=0, le=3600, description="CPU time of a graded call; a task's own run gets a quarter.")
    ] = 4.0
    memory_mb: Annotated[int, Meta(ge=16, description="Memory that one job may allocate, in MiB.")] = 512
    source_chars: Annotated[int, Meta(ge=256, description="Longest program, and longest input.")] = 32_768
    output_chars: Annotated[int, Meta(ge=256, description="Longest output, in printed form.")] = 16_384
    extra_modules: Annotated[
        tuple[str, ...], Meta(description="Modules that programs may import besides the pure standard ones.")
    ] = ()
    namespaces: Annotated[bool, Meta(description="Use Linux namespaces where the system allows them.")] = True
    landlock: Annotated[bool, Meta(description="Use Landlock where the kernel has it.")] = True

    @property
    def slots(self) -> int:
        """`workers`, with 0 resolved."""
        return self.workers or min(usable_cores(), MAX_AUTOMATIC_WORKERS)


def usable_cores() -> int:
    """How many cores this process can keep busy. A container sees all of the host's, but has a quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except OSError, ValueError:
        return cores
    return min(cores, math.ceil(quota / period))
