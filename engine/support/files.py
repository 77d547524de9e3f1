"""Reads the text files that users write."""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from engine.errors import AzrError

T = TypeVar("T")
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_text(path: Path) -> str:
    return "".join(_lines(path))


def read_json_lines(path: Path, kind: type[T]) -> Iterator[tuple[str, T]]:
    """Each line that is not blank, after the words that name it in a message. A .gz file is unpacked."""
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                # Python's own parser, since published data holds Infinity and integers of any size.
                value = msgspec.convert(json.loads(line), kind)
            except json.JSONDecodeError as error:
                raise AzrError(
                    f"{path}, line {number}: each line must be one JSON object. {error.msg}."
                ) from None
            except (ValueError, RecursionError) as error:
                raise AzrError(f"{path}, line {number}: {error}") from None
            yield f"{path}, line {number}", value


def _lines(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path.expanduser(), "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if _UNDECODED.search(line):
                    raise AzrError(f"{path}, line {number}: it is not UTF-8. Save the file as UTF-8.")
                yield line
    except (OSError, EOFError) as error:
        raise AzrError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
