"""Why a proposal may be rejected."""

from enum import StrEnum


class Reason(StrEnum):
    """Why a proposal is not a task."""

    FORMAT = "format"  # The proposal could not be read.
    TOO_LONG = "too_long"  # Its solver prompt does not fit.
    NOT_COMPOSITE = "not_composite"  # It leaves out, or redefines, a helper that it had to call.
    SYNTAX = "syntax"
    NO_FUNCTION = "no_function"
    INPUT = "input"  # Not one argument list, fails to evaluate, or is not data where it must be.
    FORBIDDEN = "forbidden"
    ERROR = "error"
    TIMEOUT = "timeout"
    MEMORY = "memory"
    CRASH = "crash"
    NO_OUTPUT = "no_output"  # `f` returned None.
    NOT_DATA = "not_data"
    TOO_LARGE = "too_large"  # The program, an input or an output.
    NONDETERMINISTIC = "nondeterministic"
    # These are gates only if `selfplay.reject` names them.
    IGNORES_INPUT = "ignores_input"
    RETURNS_INPUT = "returns_input"


class Rejected(Exception):
    """A proposal failed a gate."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason
