"""Runs untrusted Python functions, quickly, and returns their results as plain data.

    async with sandbox.open_sandbox(sandbox.Settings()) as box:
        result = await box.run("def f(x): return x * 2", "21")

docs/sandbox.md says what it promises and what it does not.
"""

from sandbox.guest.printer import NotData, TooLarge, write
from sandbox.pool import Result, Sandbox, Status, open_sandbox
from sandbox.reader import is_data, read
from sandbox.settings import Settings
from sandbox.worker import SandboxError

__all__ = [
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
    "write",
]
