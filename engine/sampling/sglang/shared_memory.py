"""Keeps a killed server from leaving files in shared memory."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MAPPED_FILE = re.compile(r" (/dev/shm/(?:sglang_loads_|sgl_shm)[^/\s]+)$", re.MULTILINE)


def unlink_shared_files(server: int) -> None:
    """Removes the names of the files that a running server has mapped. The kernel frees them when it ends."""
    for process in _family(server):
        with suppress(OSError):  # It has ended.
            for name in _MAPPED_FILE.findall(Path(f"/proc/{process}/maps").read_text(errors="replace")):
                Path(name).unlink(missing_ok=True)


def _family(process: int) -> Iterator[int]:
    yield process
    with suppress(OSError):
        for listing in Path(f"/proc/{process}/task").glob("*/children"):
            for child in listing.read_text().split():
                yield from _family(int(child))
