"""`python -m bench [NAME...] [--json]` runs every benchmark, or the named ones, each in a fresh process."""

import importlib
import os
import subprocess
import sys
from typing import Annotated, Literal, get_args

import cyclopts
import msgspec

from engine.node.placement import Devices

Name = Literal[
    "trl",
    "sampler",
    "learner",
    "lora",
    "learner-gpu",
    "sandbox",
    "engine",
    "endurance",
    "schedule",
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
        json: Print a line of JSON for each result.
    """
    if not here:
        # Both sides get the allocator's settings that azr's own processes have.
        env = os.environ | Devices([], 1).env()
        env = {key: value for key, value in env.items() if key != "CUDA_VISIBLE_DEVICES"} | os.environ
        command = [sys.executable, "-m", "bench", "--here", *["--json"] * json]
        return max(subprocess.run([*command, name], env=env).returncode for name in names or get_args(Name))
    results = sys.stdout
    sys.stdout = sys.stderr  # Peers and runs print as they go.
    for index, result in enumerate(importlib.import_module(f"bench.{names[0].replace('-', '_')}").run()):
        if not index and not json:
            print(f"# {result.hardware}", file=results)
        print(msgspec.json.encode(result).decode() if json else result.line(), file=results, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(cyclopts.run(main))
