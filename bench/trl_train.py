"""`azr train` itself, with its engine, sandbox and processes, beside TRL. Both have all of the cores."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import azr
from bench.step_loads import LOADS, words
from bench.timing import SMALL_MODEL, Measurement, Side, versus
from bench.trl_peer import best_pass_size, trl_step
from engine.model.folder import fetch
from sandbox import usable_cores

_ROUNDS = 2
_STEPS = 6  # of each of azr's runs
_TASKS = 400  # so many that a step seldom draws one twice
_LOAD = LOADS["trl"]._replace(ends_by_itself=True)  # as they must in a run, though few do
_CONFIG = """\
model = "{model}"
steps = {steps}
device = "cpu"
[selfplay]
kinds = ["bench.trl_kind:RECITAL"]
style = "compact"
propose = false
seed_file = "{folder}/tasks.jsonl"
batch_size = {prompts}
probes = {samples}
solver_samples = {samples}
max_prompt_tokens = 256
max_response_tokens = {new_tokens}
[rewards]
custom = "bench.trl_kind:by_text"
[learner]
micro_batch_tokens = 1024
recompute = false
[metrics]
port = 0
"""


def run() -> Iterator[Measurement]:
    torch.set_num_threads(usable_cores())
    folder = fetch(SMALL_MODEL)
    ours = Side()
    baseline = Side()
    with tempfile.TemporaryDirectory() as scratch:
        config = _write_config(Path(scratch))
        pass_size = best_pass_size(folder, scratch, _LOAD)
        peer = trl_step(folder, scratch, _LOAD, pass_size, steps=1 + _ROUNDS)
        peer()  # It gets a step to warm up in, and azr does not.
        for seed in range(_ROUNDS):
            ours.rates.append(_train(config, seed))
            start = time.perf_counter()
            tokens = peer()
            baseline.rates.append(tokens / (time.perf_counter() - start))
    note = f"TRL at {pass_size} samples a pass"
    yield versus("trl-train", "response tokens/s", ours=ours, baseline=baseline, note=note)


def _write_config(folder: Path) -> Path:
    """A run on tasks whose comments are the prompts."""
    length = len(_LOAD.prompts[0].split())
    tasks = [
        {"kind": "recital", "program": f"def f(x):\n    return x  # {words(seed, length)}", "input": "0"}
        for seed in range(_TASKS)
    ]
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    config = folder / "config.toml"
    sizes = {"prompts": len(_LOAD.prompts), "samples": _LOAD.samples, "new_tokens": _LOAD.new_tokens}
    config.write_text(_CONFIG.format(model=SMALL_MODEL, folder=folder, steps=_STEPS, **sizes))
    return config


def _train(config: Path, seed: int) -> float:
    """A run's response tokens a second, from its first step's start to its last step's end."""
    path = config.with_name(f"run-{seed}")
    arguments = ["train", str(config), f"--run-dir={path}", f"--set=seed={seed}"]
    subprocess.run([sys.executable, "-m", "engine", *arguments], check=True, stdout=sys.stderr)
    steps = azr.open_run(path).steps()
    return sum(step.sampled_tokens for step in steps) / sum(step.seconds for step in steps)
