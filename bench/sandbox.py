"""CRUXEval programs a second: the sandbox against bubblewrap with a new interpreter for each job."""

import ast
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
import trio

import sandbox
from bench.timing import Measurement, compare

_DEFAULT_DATA = Path(__file__).parents[2] / "shared/data/eval/cruxeval.jsonl"
_LOOPING_JOBS = 200
_LOOP_EVERY = 50
_LIMIT_SECONDS = 1  # what a task's own run gets by default


class _CruxCase(msgspec.Struct):
    """A line of CRUXEval: `code` defines `f`, and `f(input)` is `output`."""

    id: str
    code: str
    input: str
    output: str


_LOOP = _CruxCase(id="loop", code="def f():\n    while True: pass", input="", output="None")


def run() -> Iterator[Measurement]:
    data = Path(os.environ.get("AZR_CRUXEVAL", _DEFAULT_DATA))
    if not data.is_file():
        raise SystemExit(f"{data} is missing: set AZR_CRUXEVAL to CRUXEval's cruxeval.jsonl")
    if not shutil.which("bwrap"):
        raise SystemExit("the baseline needs bubblewrap: apt-get install bubblewrap")
    cases = msgspec.json.Decoder(_CruxCase).decode_lines(data.read_bytes())
    yield from trio.run(_measure_sandbox, cases)


async def _measure_sandbox(cases: list[_CruxCase]) -> list[Measurement]:
    """Times the cases as they are, and with some that loop.

    Both sides run the same programs, as many at once as there are cores, and have every output checked.
    """
    looping = cases[:_LOOPING_JOBS]
    for index in range(0, len(looping), _LOOP_EVERY):
        looping[index] = _LOOP
    settings = sandbox.Settings(cpu_seconds=_LIMIT_SECONDS)
    async with sandbox.open_sandbox(settings) as box:

        async def measure(name: str, jobs: list[_CruxCase], *, rounds: int) -> Measurement:
            ours = partial(trio.from_thread.run, _run_in_sandbox, box, jobs)
            baseline = partial(_run_in_bubblewrap, jobs, slots=settings.slots)
            return await trio.to_thread.run_sync(
                partial(compare, name, "jobs/s", ours=ours, baseline=baseline, rounds=rounds)
            )

        return [
            await measure("sandbox", cases, rounds=3),
            await measure("sandbox-looping", looping, rounds=2),
        ]


async def _run_in_sandbox(box: sandbox.Sandbox, cases: list[_CruxCase]) -> int:
    async def call(case: _CruxCase) -> None:
        result = await box.run(case.code, case.input)
        _check(case, result.value)

    async with trio.open_nursery() as nursery:
        for case in cases:
            nursery.start_soon(call, case)
    return len(cases)


def _run_in_bubblewrap(cases: list[_CruxCase], *, slots: int) -> int:
    """Runs each case in a new interpreter, which starts as quickly as it can: isolated, without `site`."""
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--clearenv"]
    for folder in ("/usr", "/lib", "/lib64", str(Path(sys.base_prefix).resolve())):
        command += ["--ro-bind-try", folder, folder]
    command += [str(Path(sys.executable).resolve()), "-I", "-S", "-c"]

    def call(case: _CruxCase) -> None:
        source = f"{case.code}\nprint(repr(f({case.input})))"
        try:
            done = subprocess.run([*command, source], capture_output=True, text=True, timeout=_LIMIT_SECONDS)
        except subprocess.TimeoutExpired:
            if case is _LOOP:
                return
            raise
        if done.returncode:
            raise RuntimeError(f"{case.id} failed under bubblewrap: {done.stderr}")
        last_line = done.stdout.splitlines()[-1]
        _check(case, ast.literal_eval(last_line))

    with ThreadPoolExecutor(slots) as threads:
        return len(list(threads.map(call, cases)))


def _check(case: _CruxCase, value: object) -> None:
    if value != ast.literal_eval(case.output):
        raise RuntimeError(f"{case.id} gave {value!r}")
