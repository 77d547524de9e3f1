"""Reads the text files that users write, and spares the folders that they have filled."""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from engine.errors import AzrError

_UNDECODED = re.compile("[\udc80-\udcff]")


def read_text(path: Path) -> str:
    """The whole file, which must be UTF-8."""
    return "".join(_lines(path))


def read_json_lines[T](path: Path, kind: type[T]) -> Iterator[tuple[str, T]]:
    """Each line that is not blank, after the words that name it in a message. A .gz file is unpacked."""
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            # Python's own parser, since published data holds Infinity and integers of any size.
            value = msgspec.convert(json.loads(line), kind)
        except json.JSONDecodeError as error:
            raise AzrError(f"{place}: each line must be one JSON object. {error.msg}.") from None
        except (ValueError, RecursionError) as error:
            raise AzrError(f"{place}: {error}") from None
        yield place, value


def require_empty(folder: Path) -> None:
    """Refuses a folder that azr is about to fill, if it holds anything."""
    if folder.exists() and any(folder.iterdir()):
        raise AzrError(f"{folder} is not empty, and azr overwrites nothing. Choose another folder.")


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
