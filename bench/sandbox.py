"""CRUXEval programs a second: the sandbox against bubblewrap with a new interpreter for each job."""

import ast
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import trio

import sandbox
from bench.timing import Result, compare, use_one_core

DEFAULT_DATA = Path(__file__).parents[2] / "shared/data/eval/cruxeval.jsonl"
BASELINE_JOBS = 100  # The slow side runs only the first programs, to keep its rounds short.
LIMIT_SECONDS = 1  # what a task's own run gets by default
LOOP = {"id": "loop", "code": "def f():\n    while True: pass", "input": "", "output": "None"}

Case = dict[str, str]


def run() -> Iterator[Result]:
    """Both sides run as many jobs at once as there are cores, and have every output checked."""
    data = Path(os.environ.get("AZR_CRUXEVAL", DEFAULT_DATA))
    if not data.is_file():
        raise SystemExit(f"{data} is missing: set AZR_CRUXEVAL to CRUXEval's cruxeval.jsonl")
    if not shutil.which("bwrap"):
        raise SystemExit("the baseline needs bubblewrap: apt-get install bubblewrap")
    cases = [json.loads(line) for line in data.read_text().splitlines()]
    settings = sandbox.Settings(cpu_seconds=LIMIT_SECONDS)
    looping = [case if index % 50 else LOOP for index, case in enumerate(cases)]

    def measure(box: sandbox.Sandbox) -> list[Result]:
        return [
            compare(
                name,
                "jobs/s",
                partial(trio.from_thread.run, _ours, box, jobs),
                partial(_baseline, settings.slots, jobs[:BASELINE_JOBS]),
                rounds,
            )
            for name, jobs, rounds in (("sandbox", cases, 5), ("sandbox-looping", looping[:200], 2))
        ]

    async def main() -> list[Result]:
        async with sandbox.open_sandbox(settings) as box:
            return await trio.to_thread.run_sync(measure, box)

    yield from trio.run(main)
    yield _bare_forks(cases)


def _bare_forks(cases: list[Case]) -> Result:
    """The most that a fork for each job could reach: no walls, no messages, no checks. On one core."""
    use_one_core()
    script = (
        "import ctypes, os, sys\n"
        "fork = ctypes.PyDLL(None).fork\n"
        "for source in sys.stdin.read().split('\\0'):\n"
        "    if not fork(): exec(source, {}); os._exit(0)\n"
        "    os.wait()"
    )
    sources = "\0".join(f"{case['code']}\nrepr(f({case['input']}))" for case in cases)

    def forks() -> int:
        subprocess.run(
            [sys.executable, "-S", "-c", script], input=sources, text=True, check=True, capture_output=True
        )
        return len(cases)

    return compare("sandbox-ceiling", "jobs/s", forks, partial(_baseline, 1, cases[:BASELINE_JOBS]), 3)


async def _ours(box: sandbox.Sandbox, cases: list[Case]) -> int:
    async def call(case: Case) -> None:
        _check(case, (await box.run(case["code"], case["input"])).value)

    async with trio.open_nursery() as nursery:
        for case in cases:
            nursery.start_soon(call, case)
    return len(cases)


def _baseline(slots: int, cases: list[Case]) -> int:
    """The interpreter starts as quickly as it can: isolated, and without `site`."""
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--clearenv"]
    for folder in ("/usr", "/lib", "/lib64", sys.base_prefix):
        command += ["--ro-bind-try", folder, folder]
    command += [str(Path(sys.executable).resolve()), "-I", "-S", "-c"]

    def call(case: Case) -> None:
        source = f"{case['code']}\nprint(repr(f({case['input']})))"
        with suppress(subprocess.TimeoutExpired) if case is LOOP else nullcontext():
            done = subprocess.run([*command, source], capture_output=True, text=True, timeout=LIMIT_SECONDS)
            _check(case, ast.literal_eval(done.stdout.splitlines()[-1]))

    with ThreadPoolExecutor(slots) as threads:
        return len(list(threads.map(call, cases)))


def _check(case: Case, value: object) -> None:
    if value != ast.literal_eval(case["output"]):
        raise RuntimeError(f"{case['id']} gave {value!r}")
