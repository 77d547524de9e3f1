"""Runs several simulations at once, each in a child: one takes seconds, and holds the interpreter's lock."""

import gc
import pickle
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from engine.errors import AzrError, last_words
from engine.node.children import python_module
from engine.planning.simulation import Prediction, Simulation
from sandbox import usable_cores

_LEAST_SAMPLES = 10_000  # A simulation of fewer is over before a child has started.


def run_all(simulations: Sequence[Simulation]) -> list[Prediction]:
    workers = min(usable_cores(), len(simulations))
    if workers < 2 or max(simulation.samples for simulation in simulations) < _LEAST_SAMPLES:
        return [simulation.run() for simulation in simulations]
    with ThreadPoolExecutor(workers) as threads:
        return list(threads.map(_run_in_child, simulations))


def _run_in_child(simulation: Simulation) -> Prediction:
    child = subprocess.run(python_module(__name__), input=pickle.dumps(simulation), capture_output=True)
    if child.returncode:
        cause = last_words(child.stderr.decode(errors="replace"), child.returncode)
        raise AzrError(f"A simulation failed: {cause}")
    prediction: Prediction = pickle.loads(child.stdout)
    return prediction


if __name__ == "__main__":
    gc.disable()  # It would take a tenth of this short process's time.
    sys.stdout.buffer.write(pickle.dumps(pickle.load(sys.stdin.buffer).run()))
