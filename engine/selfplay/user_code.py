"""Loads the user's own code, and points into it when it fails."""

import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from engine.errors import AzrError
from sandbox import SandboxError

_OWN_PACKAGES = ("azr", "engine", "sandbox")
_named_packages: set[str] = set()  # those that a config has named, wherever they are installed


def resolve(path: str, key: str) -> Any:
    """The object at `module:NAME`, where the module may also lie in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    _named_packages.add(_package(path.partition(":")[0]))
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # whatever the user's module raises
        cause = _located(error) or f"{type(error).__name__}: {error}"
        raise AzrError(f"Cannot load {path}, named in {key}: {cause}") from error


@contextmanager
def locating_user_errors() -> Iterator[None]:
    """Raises an exception from the user's code as an `AzrError` that names its file and line."""
    try:
        yield
    except (AzrError, SandboxError):
        raise
    except Exception as error:
        if message := _located(error):
            raise AzrError(message) from error
        raise


def _located(error: Exception) -> str | None:
    """The error after the innermost line of the user's code that it passed through, if there is one."""
    name = type(error).__name__
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f"{error.filename}, line {error.lineno}: {name}: {error.msg}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if _is_users(frame):
            code = frame.f_code
            return f"{code.co_filename}, line {line}, in {code.co_name}: {name}: {error}"
    return None


def _is_users(frame: FrameType) -> bool:
    package = _package(frame.f_globals.get("__name__") or "")
    if package in _OWN_PACKAGES or package in sys.stdlib_module_names:
        return False
    file = Path(frame.f_code.co_filename)
    is_library = "site-packages" in file.parts or "dist-packages" in file.parts
    return package in _named_packages or (file.is_file() and not is_library)


def _package(module: str) -> str:
    return module.partition(".")[0]
