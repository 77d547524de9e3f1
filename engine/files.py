"""Reads the text files that users write."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from engine.errors import AzrError

T = TypeVar("T")
_UNREADABLE = (OSError, UnicodeDecodeError, EOFError)


def read_text(path: Path) -> str:
    return "".join(_lines(path))


def read_json_lines(path: Path, kind: type[T]) -> Iterator[tuple[str, T]]:
    """Each line that is not blank, after the words that name it in a message. A .gz file is unpacked."""
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                # Python's own parser, since published data holds Infinity and integers of any size.
                value = msgspec.convert(json.loads(line), kind)
            except (ValueError, RecursionError) as error:
                raise AzrError(f"{path}, line {number}: {getattr(error, 'msg', error)}") from None
            yield f"{path}, line {number}", value


def _lines(path: Path) -> Iterator[str]:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(
            path.expanduser(), "rt", encoding="utf-8-sig"
        ) as file:
            yield from file
    except _UNREADABLE as error:
        raise AzrError(f"Cannot read {path} as UTF-8 text: {error}") from None
