"""`python -m bench [NAME...] [--json]` runs every benchmark, or the named ones, each in a fresh process."""

import importlib
import os
import subprocess
import sys
from collections.abc import Iterable
from typing import Annotated, Literal, get_args

import cyclopts
import msgspec

from bench.step_loads import LOADS
from bench.timing import Measurement
from engine.node.placement import Devices
lazy from bench import trl

Name = Literal[
    "trl",
    "trl-unshared",
    "trl-long",
    "trl-ragged",
    "trl-lora",
    "trl-train",
    "sampler",
    "sampler-limits",
    "learner",
    "lora",
    "paths",
    "learner-gpu",
    "sampler-gpu",
    "sandbox",
    "engine",
    "endurance",
    "schedule",
    "turns",
    "learning",
    "simulated",
    "commands",
]
Flag = Annotated[bool, cyclopts.Parameter(negative=())]


def main(
    *names: Name, json: Flag = False, here: Annotated[Flag, cyclopts.Parameter(show=False)] = False
) -> int:
    """Time azr beside its peers.

    Args:
        names: The benchmarks to run. By default, all.
        json: Print a line of JSON for each measurement.
    """
    if here:
        _run_here(names[0], as_json=json)
        return 0
    return max(_run_in_child(name, as_json=json) for name in names or get_args(Name))


def _run_in_child(name: Name, *, as_json: bool) -> int:
    """Runs one benchmark in a fresh process, and returns its exit status."""
    # Both sides get the allocator's settings that azr's own processes have.
    defaults = Devices(gpus=[], threads=1).env()
    defaults.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-m", "bench", "--here", name]
    if as_json:
        command.append("--json")
    return subprocess.run(command, env=defaults | os.environ).returncode


def _run_here(name: Name, *, as_json: bool) -> None:
    """Runs one benchmark in this process, and prints each measurement as it comes."""
    output = sys.stdout
    sys.stdout = sys.stderr  # Peers and runs print as they go.
    for index, measurement in enumerate(_measurements(name)):
        if as_json:
            print(msgspec.json.encode(measurement).decode(), file=output, flush=True)
            continue
        if index == 0:
            print(f"# {measurement.hardware}", file=output)
        print(measurement.line(), file=output, flush=True)


def _measurements(name: Name) -> Iterable[Measurement]:
    if name in LOADS:
        return trl.run(name)
    benchmark: Iterable[Measurement] = importlib.import_module(f"bench.{name.replace('-', '_')}").run()
    return benchmark


if __name__ == "__main__":
    sys.exit(cyclopts.run(main))
