"""Downloads from the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from engine.errors import AzrError


class DownloadFailed(AzrError):
    """Its message is the first line of the hub's own."""


def download(
    name: str, patterns: Sequence[str], kind: Literal["model", "dataset"], revision: str | None = None
) -> Path:
    """The folder in the hub's cache that holds the matching files. Its name is the repository's commit."""
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            name, repo_type=kind, allow_patterns=list(patterns), revision=revision
        )
    except Exception as error:  # the hub's errors have no common base
        raise DownloadFailed(str(error).strip().partition("\n")[0]) from None
    return Path(folder)
