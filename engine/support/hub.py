"""Downloads from the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

lazy import huggingface_hub
lazy from huggingface_hub import constants
lazy from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from engine.errors import AzrError

_LONGEST_TIMEOUT = 24 * 3600
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class DownloadFailed(AzrError):
    """Its message says why, and what to do if that is known."""


def download(
    name: str, patterns: Sequence[str], kind: Literal["model", "dataset"], revision: str | None = None
) -> Path:
    """The folder in the hub's cache that holds the matching files. Its name is the repository's commit."""
    _limit_timeout()
    try:
        folder = huggingface_hub.snapshot_download(
            name, repo_type=kind, allow_patterns=list(patterns), revision=revision
        )
    except GatedRepoError:
        raise DownloadFailed(f"it is gated. Accept its terms on the hub, and {_LOG_IN}.") from None
    except RepositoryNotFoundError:
        raise DownloadFailed(
            f"the hub has no {kind} of that name. Check the spelling or, if it is private, {_LOG_IN}."
        ) from None
    except Exception as error:  # the hub's errors have no common base
        raise DownloadFailed(str(error).strip().partition("\n")[0]) from None
    return Path(folder)


def tensor_sizes(model: str, revision: str) -> dict[str, list[int]]:
    """The sizes of a model's tensors, from the headers of its files. Empty: the hub cannot say."""
    _limit_timeout()
    try:
        metadata = huggingface_hub.get_safetensors_metadata(model, revision=revision)
    except Exception:  # A plan does without them, and a download says what is wrong.
        return {}
    files = metadata.files_metadata.values()
    return {name: tensor.shape for file in files for name, tensor in file.tensors.items()}


def _limit_timeout() -> None:
    """An HF_HUB_ETAG_TIMEOUT of years, which stands for never, overflows as the hub's client connects."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
