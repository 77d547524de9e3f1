"""Runs untrusted Python functions, quickly, and returns their results as plain data.

    async with sandbox.open_sandbox(sandbox.Settings()) as box:
        result = await box.run("def f(x): return x * 2", "21")

docs/sandbox.md says what it promises and what it does not.
"""

from typing import TYPE_CHECKING

from sandbox.guest.gate import PURE_MODULES
from sandbox.guest.printer import NotData, TooLarge, write
from sandbox.reader import is_data, read, read_arguments
from sandbox.settings import Settings, usable_cores

if TYPE_CHECKING:
    from sandbox.pool import Result, Sandbox, Status, open_sandbox
    from sandbox.worker import SandboxError

__all__ = [
    "PURE_MODULES",
    "NotData",
    "Result",
    "Sandbox",
    "SandboxError",
    "Settings",
    "Status",
    "TooLarge",
    "is_data",
    "open_sandbox",
    "read",
    "read_arguments",
    "usable_cores",
    "write",
]


def __getattr__(name: str) -> object:
    """Loads the pool on first use, because importing trio takes longer than reading a config should."""
    if name not in __all__:
        raise AttributeError(f"module 'sandbox' has no attribute {name!r}")
    from sandbox import pool

    return getattr(pool, name)
