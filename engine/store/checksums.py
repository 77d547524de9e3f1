"""The checksums of a checkpoint's files."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import xxhash

NAME = "checksums.json"


def write(folder: Path, files: Sequence[Path]) -> Path:
    """Writes down the checksums of these files of the folder, and returns where."""
    by_name = dict(zip((file.name for file in files), _checksums(files), strict=True))
    (folder / NAME).write_bytes(msgspec.json.encode(by_name))
    return folder / NAME


def damaged_file(folder: Path) -> str | None:
    """The name of a file that is missing or has changed, if there is one. Format 1 has no checksums."""
    if not (folder / NAME).exists():
        return None
    try:
        by_name = msgspec.json.decode((folder / NAME).read_bytes(), type=dict[str, str])
    except msgspec.DecodeError, UnicodeDecodeError:
        return NAME
    for name in by_name:
        if not (folder / name).is_file():
            return name
    found = _checksums([folder / name for name in by_name])
    return next((name for name, actual in zip(by_name, found, strict=True) if actual != by_name[name]), None)


def _checksums(files: Sequence[Path]) -> list[str]:
    """Each rank writes a file of its own, so they are read side by side."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(_checksum, files))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
