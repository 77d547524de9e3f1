"""The judge: the three gates on a proposal, and the two ways to grade an answer.

Programs run in the sandbox and return plain data. Every comparison happens here, with Python's `==`, so
an expected output never enters the sandbox and no program has a say in its verdict.
"""

from collections.abc import Sequence
from typing import Protocol

import sandbox
from engine.selfplay.chance import runs_needed
from engine.selfplay.reasons import Reason, Rejected
from engine.support.activity import Activity
from sandbox import Status

OWN_RUN_SHARE = 0.25  # Of the grading limit, so that a right answer still fits on a loaded machine.


class ProgramRunner(Protocol):
    """Runs programs as `sandbox.Sandbox` does."""

    @property
    def settings(self) -> sandbox.Settings: ...

    async def run(
        self, program: str, arguments: str, *, cpu_seconds: float | None = None, interpreter: int = 0
    ) -> sandbox.Result: ...


class CountedRunner:
    """A `ProgramRunner` that counts another's jobs and busy time."""

    def __init__(self, inner: ProgramRunner, activity: Activity) -> None:
        self.settings = inner.settings
        self._inner = inner
        self._activity = activity
        activity.busy["sandbox"].capacity = inner.settings.slots

    async def run(
        self, program: str, arguments: str, *, cpu_seconds: float | None = None, interpreter: int = 0
    ) -> sandbox.Result:
        with self._activity.sandbox_job():
            return await self._inner.run(program, arguments, cpu_seconds=cpu_seconds, interpreter=interpreter)


class Judge:
    """Runs programs and compares their results. It takes any text.

    The only exception besides Rejected is SandboxError, for a fault of ours.
    """

    def __init__(self, box: ProgramRunner) -> None:
        self.box = box

    async def outputs(self, program: str, inputs: Sequence[str]) -> tuple[str, ...]:
        """The printed output for each input. Raises Rejected at the first gate that an input fails."""
        return tuple([await self._output(program, arguments) for arguments in inputs])

    async def exception(self, program: str, arguments: str) -> str | None:
        """The name of what the call raises, or None if it returns. Any other ending is `Rejected`."""
        limit = OWN_RUN_SHARE * self.box.settings.cpu_seconds
        names = set()
        for interpreter in range(runs_needed(program, arguments)):
            result = await self.box.run(program, arguments, cpu_seconds=limit, interpreter=interpreter)
            if result.status not in (Status.OK, Status.ERROR):
                raise Rejected(Reason[result.status.name])
            names.add(result.text.partition(":")[0] if result.status is Status.ERROR else None)
        if len(names) > 1:
            raise Rejected(Reason.NONDETERMINISTIC)
        return names.pop()

    def is_data(self, program: str, arguments: str) -> bool:
        """Whether an argument list is only data, which may build the program's own classes."""
        return self._fits(program, arguments) and sandbox.is_data(program, arguments)

    def plain_values(self, program: str, arguments: str) -> list[object] | None:
        """The values of an argument list that has no keyword, and needs nothing of the program."""
        data = sandbox.read_arguments(program, arguments) if self._fits(program, arguments) else None
        return None if data is None or data.keywords or data.classes else data.positional

    def matches(self, answer: str, output: str) -> bool:
        """Whether `answer` is data equal to the printed `output`."""
        if len(answer) > 2 * self.box.settings.output_chars:  # Room for looser spacing than the printer's.
            return False
        try:
            return _equals(sandbox.read(answer), output)
        except sandbox.NotData:
            return False

    async def reproduces(self, program: str, inputs: Sequence[str], outputs: Sequence[str]) -> bool:
        """Whether `program` gives each printed output on its input. Stops at the first that it does not."""
        for arguments, output in zip(inputs, outputs, strict=True):
            result = await self.box.run(program, arguments)
            if result.status is not Status.OK or not _equals(result.value, output):
                return False
        return True

    async def returns(self, program: str, arguments: str) -> bool:
        """Whether the call returns data, whatever that is."""
        result = await self.box.run(program, arguments)
        return result.status is Status.OK

    async def run_once(self, program: str, arguments: str) -> sandbox.Result:
        """The result of a call that passes every gate but that of determinism. Raises `Rejected`."""
        limit = OWN_RUN_SHARE * self.box.settings.cpu_seconds
        result = await self.box.run(program, arguments, cpu_seconds=limit)
        if result.status is not Status.OK:
            raise Rejected(Reason[result.status.name])
        if result.value is None:
            raise Rejected(Reason.NO_OUTPUT)
        return result

    def _fits(self, program: str, arguments: str) -> bool:
        return max(len(program), len(arguments)) <= self.box.settings.source_chars

    async def _output(self, program: str, arguments: str) -> str:
        first = await self.run_once(program, arguments)
        for interpreter in range(1, runs_needed(program, arguments)):
            # The full limit: the first run has settled that the program is quick enough.
            again = await self.box.run(program, arguments, interpreter=interpreter)
            if again.status is not Status.OK or again.value != first.value:
                raise Rejected(Reason.NONDETERMINISTIC)
        return first.text


def _equals(value: object, output: str) -> bool:
    try:
        return value == sandbox.read(output)
    except sandbox.NotData:
        return False
