"""Loads the user's own code, and points into it when it fails."""

import inspect
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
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
        if path.startswith("__main__:"):
            cause += ". It is defined in a script or a notebook, so train from there."
        raise AzrError(f"Cannot load {path}, named in {key}: {cause}") from error


def describe(function: object, name: str) -> str:
    """`name`, followed by where the function is defined."""
    code = getattr(function, "__code__", None)
    return f"{name} ({code.co_filename}, line {code.co_firstlineno})" if code else name


def require_arguments(function: Any, name: str, arguments: Sequence[str]) -> None:
    """Refuses a function that cannot be called with these arguments."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise AzrError(f"{describe(function, name)} must be a function of {', '.join(arguments)}.") from None


async def awaited(result: Any) -> Any:
    """The value of a call to the user's function, whether that is plain, async, or returns an awaitable."""
    while inspect.isawaitable(result):
        result = await result
    return result


@contextmanager
def locating_user_errors() -> Iterator[None]:
    """Raises an exception from the user's code as an `AzrError` that names its file and line."""
    try:
        yield
    except AzrError, SandboxError:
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
        if is_users(frame.f_globals.get("__name__") or "", Path(frame.f_code.co_filename)):
            code = frame.f_code
            return f"{code.co_filename}, line {line}, in {code.co_name}: {name}: {error}"
    return None


def is_users(module: str, file: Path) -> bool:
    """Whether a module, which lies at `file`, is the user's own and not a library's."""
    package = _package(module)
    if package in _OWN_PACKAGES or package in sys.stdlib_module_names:
        return False
    is_library = "site-packages" in file.parts or "dist-packages" in file.parts
    return package in _named_packages or (file.exists() and not is_library)


def _package(module: str) -> str:
    return module.partition(".")[0]
