"""CRUXEval programs a second: the sandbox against bubblewrap with a new interpreter for each job."""

import ast
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trio

import sandbox
from bench.timing import Comparison, compare

DEFAULT_DATA = Path(__file__).parents[2] / "shared/data/eval/cruxeval.jsonl"
BASELINE_STRIDE = 10  # The slow side runs every tenth program, to keep its rounds short.

Case = dict[str, str]


def run() -> Iterator[Comparison]:
    """Both sides run as many jobs at once as there are cores, and have every output checked."""
    data = Path(os.environ.get("AZR_CRUXEVAL", DEFAULT_DATA))
    if not data.is_file():
        raise SystemExit(f"{data} is missing: set AZR_CRUXEVAL to CRUXEval's cruxeval.jsonl")
    if not shutil.which("bwrap"):
        raise SystemExit("the baseline needs bubblewrap: apt-get install bubblewrap")
    cases = [json.loads(line) for line in data.read_text().splitlines()]
    settings = sandbox.Settings()

    async def main() -> Comparison:
        async with sandbox.open_sandbox(settings) as box:
            return await trio.to_thread.run_sync(
                compare,
                "sandbox against bubblewrap",
                "jobs/s",
                lambda: trio.from_thread.run(_ours, box, cases),
                lambda: _baseline(settings.slots, cases[::BASELINE_STRIDE]),
            )

    yield trio.run(main)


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
        printed = subprocess.run([*command, source], capture_output=True, text=True, check=True).stdout
        _check(case, ast.literal_eval(printed.splitlines()[-1]))

    with ThreadPoolExecutor(slots) as threads:
        return len(list(threads.map(call, cases)))


def _check(case: Case, value: object) -> None:
    if value != ast.literal_eval(case["output"]):
        raise RuntimeError(f"{case['id']} gave {value!r}")
