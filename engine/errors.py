"""The exceptions that users are meant to read."""

import signal


class AzrError(Exception):
    """Ends a command. The message names the cause and, where there is one, the fix."""

    status = 1


class Interrupted(AzrError):
    def __init__(self, number: int, when: str) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name} {when}.")
        self.status = 128 + number
