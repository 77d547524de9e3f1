"""Child processes that cannot outlive the engine, and whose death is raised with its cause."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import trio

from engine.errors import Died, last_words
from engine.node.link import ChildLink

# Leaves a watcher in the child's process group, which kills the group once the engine's end of its standard
# input closes. The kernel closes it however the engine dies, and this reaches grandchildren too. SIGTERM is
# ignored, because a scheduler sends it to every process, and the learner has yet to checkpoint.
_LIFELINE = 'trap "" TERM; exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) & exec "$@" 3<&-'
_CTRL_C_SECONDS = 2
_ERROR_LINE = re.compile(r"^\S*(?:Error|Exception): .+|^.+: error: .+", re.MULTILINE)


def python_module(name: str) -> list[str]:
    """The command that runs one of azr's modules."""
    return [sys.executable, "-P", "-m", name]  # -P, or a folder named `engine` here would be run instead


class Children:
    """Starts processes that live as long as `nursery`. Each writes to a file of its own in `logs`."""

    def __init__(self, nursery: trio.Nursery, logs: Path) -> None:
        self._nursery = nursery
        self._logs = logs

    async def start(self, name: str, command: Sequence[str], env: Mapping[str, str]) -> int:
        """Starts a process, and returns its id. Its end, whenever it comes, is raised as `Died`."""
        process_id: int = await self._nursery.start(self._supervise, name, command, env)
        return process_id

    async def link(self, setup: object, incoming: Any) -> ChildLink[Any]:
        """Opens a link, whose address a child takes as its argument. `setup` is its first message."""
        link: ChildLink[Any] = ChildLink(incoming)
        await self._nursery.start(link.hold, setup)
        return link

    async def _supervise(
        self, name: str, command: Sequence[str], env: Mapping[str, str], task_status: trio.TaskStatus[int]
    ) -> None:
        log = self._logs / f"{name}.log"
        with log.open("ab") as output:
            start = output.tell()
            process = await trio.lowlevel.open_process(
                ["/bin/sh", "-c", _LIFELINE, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | env,
                start_new_session=True,  # Ctrl-C goes to the engine alone
            )
        try:
            task_status.started(process.pid)
            status = await process.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with trio.move_on_after(10, shield=True):
                assert process.stdin is not None
                await process.stdin.aclose()
                await process.wait()
        if status == -signal.SIGINT:
            # Ctrl-C can reach a child in the instant before it leaves the engine's group. The engine has had
            # it too, and its stop is the cause to report.
            await trio.sleep(_CTRL_C_SECONDS)
        raise Died(f"The {name} {_cause_of_death(status, log, start)} Its log is {log}.")


def _cause_of_death(status: int, log: Path, start: int) -> str:
    """The end of a sentence about a dead child, from its exit status and its log since byte `start`."""
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 16384))
        tail = re.sub(r"\[rank\d+\]: ", "", file.read().decode(errors="replace"))
    errors = _ERROR_LINE.findall(tail)
    last = errors[-1] if errors else last_words(tail, status)
    last = last.removeprefix("engine.errors.AzrError: ")[:500].rstrip(".")
    if status >= 0:
        return f"stopped: {last}."
    ended = f"was ended by a signal ({signal.strsignal(-status)})"
    if errors:  # SGLang kills itself when one of its processes fails
        return f"{ended}. Its last error was {last}."
    return f"{ended}, as happens when memory runs out." if status == -signal.SIGKILL else f"{ended}."
