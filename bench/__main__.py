"""`python -m bench [NAME...] [--json]` runs every benchmark, or the named ones."""

import importlib
from typing import Annotated, Literal, get_args

import cyclopts
import msgspec

Name = Literal["sampler", "sandbox"]


def main(*names: Name, json: Annotated[bool, cyclopts.Parameter(negative=())] = False) -> None:
    """Time azr beside its peers.

    Args:
        names: The benchmarks to run. By default, all.
        json: Print a line of JSON for each result.
    """
    for name in names or get_args(Name):
        for result in importlib.import_module(f"bench.{name}").run():
            line = (
                f"{result.name:<18} {result.ours:8.1f} {result.unit}, baseline {result.baseline:8.1f}"
                f"  {result.ratio:5.1f}x  (spread {result.spread:.0%})"
            )
            print(msgspec.json.encode(result).decode() if json else line, flush=True)


cyclopts.run(main)
