"""The safety gate: which modules a program may import. It shapes programs; the walls are the kernel's."""

import builtins

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from types import CodeType
    from typing import Any, NoReturn

# Loaded ahead in the workers that serve programs with imports.
COMMON_MODULES = (
    *("bisect", "collections", "copy", "dataclasses", "decimal", "enum", "fractions", "functools", "heapq"),
    *("itertools", "json", "math", "operator", "re", "string", "typing", "base64"),
)
PURE_MODULES = (
    *COMMON_MODULES,
    *("__future__", "abc", "array", "binascii", "cmath", "contextlib", "difflib", "graphlib", "numbers"),
    *("queue", "statistics", "struct", "textwrap", "unicodedata"),
)
IMPURE_BUILTINS = ("open", "input", "breakpoint")
_IMPORT_FLAG_BITS = 2  # In an import instruction, they say whether it is lazy.


class SafetyGate:
    """Refuses imports of modules that are not allowed, and calls of the impure built-ins.

    A gated program runs with `builtins` in place of Python's own. `refuse` ends the job on the spot, so that
    a program cannot catch the refusal and carry on.
    """

    def __init__(self, extra_modules: Iterable[str], refuse: Callable[[str], NoReturn]) -> None:
        self.allowed = {name.partition(".")[0] for name in (*PURE_MODULES, *extra_modules)}
        self.refuse = refuse
        self.builtins = vars(builtins) | {"id": _scrambled_id}
        self.builtins["__import__"] = self.builtins["__lazy_import__"] = self._import
        for name in IMPURE_BUILTINS:
            self.builtins[name] = lambda *args, _name=name, **keywords: refuse(f"{_name}()")

    def inspect(self, code: CodeType) -> None:
        """Checks every import statement in `code`, even those that this input does not reach."""
        for name in _imports(code):
            if not self._allows(name):
                self.refuse(f"import {name}")

    def _allows(self, name: str) -> bool:
        return name.partition(".")[0] in self.allowed

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """The program's `__import__`."""
        if level == 0 and self._allows(name):
            return __import__(name, globals, locals, fromlist)
        if fromlist == [] and globals is not None:
            # C code that needs a module comes through here like this, and then looks in sys.modules.
            __import__(name)
            return None
        self.refuse(f"import {name}")


def _scrambled_id(value: object, /) -> int:
    """The program's `id`. Every bit of it depends on the hash seed, where a real one's last bits do not."""
    return (id(value) * (hash("scale") | 1) + hash("shift")) % 2**64


def _imports(code: CodeType) -> Iterator[str]:
    """The modules that import statements name, in `code` and in the functions and classes inside it."""
    from opcode import EXTENDED_ARG, opmap

    high_bits = 0  # An argument of over one byte starts in the EXTENDED_ARG instructions before it.
    import_name = opmap["IMPORT_NAME"]
    for operation, low_byte in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        argument = high_bits | low_byte
        if operation == import_name:
            yield code.co_names[argument >> _IMPORT_FLAG_BITS]
        high_bits = argument << 8 if operation == EXTENDED_ARG else 0
    for constant in code.co_consts:
        if type(constant) is type(code):
            yield from _imports(constant)
