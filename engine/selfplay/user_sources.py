"""Finds the source of the user's plug-ins, and of the user's own modules that those import."""

import ast
import importlib.util
import inspect
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from engine.selfplay.programs import UNREADABLE, parse
from engine.selfplay.user_code import is_users


class UserSource(NamedTuple):
    file: str
    text: str


def sources_of(plugins: Sequence[str]) -> dict[str, UserSource]:
    """The source behind each `module:NAME`, by module.

    Of a script or a notebook only the named function counts, since the rest starts the run.
    """
    sources = {}
    waiting = []
    for plugin in plugins:
        module = plugin.partition(":")[0]
        if module != "__main__":
            waiting.append(module)
            continue
        with suppress(OSError, TypeError):  # It has no source of its own.
            sources[plugin.replace(":", ".")] = UserSource(
                plugin, inspect.getsource(pkgutil.resolve_name(plugin))
            )
    while waiting:
        module = waiting.pop()
        if module not in sources and (spec := _users_spec(module)):
            assert spec.origin is not None
            text = importlib.util.decode_source(Path(spec.origin).read_bytes())
            sources[module] = UserSource(spec.origin, text)
            waiting += _imports(text, spec.parent or "")
            waiting += filter(None, [spec.parent])
    return sources


def _users_spec(module: str) -> ModuleSpec | None:
    """Where a module is, if it is the user's. Only such a one's packages are imported to find out."""
    parent = module.rpartition(".")[0]
    try:
        outer = importlib.util.find_spec(module.partition(".")[0])
        if module == "__main__" or outer is None:
            return None
        place = outer.origin or next(iter(outer.submodule_search_locations or ()), "")
        if not is_users(module, Path(place)) or (parent and not _is_package(parent)):
            return None
        spec = importlib.util.find_spec(module)
    except ImportError, ValueError:
        return None
    return spec if spec and spec.origin and spec.origin.endswith(".py") else None


def _is_package(module: str) -> bool:
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.submodule_search_locations is not None


def _imports(text: str, package: str) -> Iterator[str]:
    """Each name that the source imports. Not all of them are modules."""
    with suppress(*UNREADABLE, ImportError):
        for node in ast.walk(parse(text)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield module
                yield from (f"{module}.{alias.name}" for alias in node.names)
