"""A step's summary as one line, the same in a live run and in `azr inspect`."""

from statistics import fmean
from typing import Any


def step_line(summary: dict[str, Any]) -> str:
    propose, solve = (
        fmean(reward for name, reward in summary["reward"].items() if name.endswith(role))
        for role in ("/propose", "/solve")
    )
    return (
        f"step {summary['step']:<3} {summary['seconds']:5.1f} s  lag {summary['max_lag']}"
        f"  valid {summary['valid_rate']:4.0%}  new {summary['new_task_rate']:4.0%}"
        f"  solved {fmean(summary['solve_rate'].values()):4.0%}"
        f"  reward: propose {propose:+.2f} solve {solve:+.2f}"
        + ("  (update skipped: the gradient was not finite)" if summary["grad_norm"] is None else "")
    )
