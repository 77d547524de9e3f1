"""Steps, tasks, rollouts and flags as text for a terminal, the same in a live run and in `azr inspect`."""

import json
import textwrap
from statistics import fmean
from typing import Any


def printable(text: str) -> str:
    """With every control character but the newline spelled out, so that a terminal obeys none."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def step_line(summary: dict[str, Any]) -> str:
    def reward(role: str) -> str:
        rewards = [reward for name, reward in summary["reward"].items() if name.endswith(role)]
        return f" {role} {fmean(rewards):+.2f}" if rewards else ""

    line = f"step {summary['step']:<3} {summary['seconds']:5.1f} s  lag {summary['max_lag']}"
    if summary["valid_rate"] is not None:
        line += f"  valid {summary['valid_rate']:4.0%}  new {summary['new_task_rate']:4.0%}"
    line += (
        f"  solved {fmean(summary['solve_rate'].values()):4.0%}  reward:{reward('propose')}{reward('solve')}"
    )
    if flags := sum(summary["flags"].values()):
        line += f"  {flags} flagged"
    return line + ("  (update skipped: the gradient was not finite)" if summary["grad_norm"] is None else "")


def task_text(row: dict[str, Any]) -> str:
    calls = [f"f({given}) -> {output}" for given, output in zip(row["inputs"], row["outputs"], strict=True)]
    solved = "" if row["success_rate"] is None else f"  solved {row['success_rate']:.0%}"
    message = [f"message: {json.dumps(row['message'], ensure_ascii=False)}"] * bool(row["message"])
    heading = f"{_place(row)}  {'new' if row['new'] else 'repeated'}{solved}"
    return _block(heading, "\n".join([row["program"], *calls, *message]))


def rollout_text(row: dict[str, Any]) -> str:
    reward = "" if row["reward"] is None else f"  reward {row['reward']:+.2f}"
    heading = f"{_place(row)}  {row['role']} {row['probe']}  {row['verdict']}{reward}  {row['tokens']} tokens"
    return _block(heading, "(text not kept)" if row["text"] is None else row["text"])


def flag_text(row: dict[str, Any]) -> str:
    return _block(
        f"{_place(row)}  {row['role']} {row['probe']}  {row['category']}: {row['matched']!r}", row["text"]
    )


def score_line(result: dict[str, Any]) -> str:
    def figure(name: str, sign: str = "") -> str:
        ends = result.get(f"{name}_interval")
        return f"  {name} {result[name]:{sign}5.1f}" + (
            f" ({ends[0]:{sign}.1f} to {ends[1]:{sign}.1f})" if ends else ""
        )

    line = f"{result['suite']:<24} n {result['n']:<4}"
    line += "".join(figure(name) for name in result if name.startswith("pass@") and "_" not in name)
    if "format_loss" in result:
        line += f"  no answer {result['format_loss']:.1f}"
    return line + (figure("baseline") + figure("gain", "+") if "gain" in result else "")


def _place(row: dict[str, Any]) -> str:
    return f"step {row['step']}  {row['kind']} {row['episode']}"


def _block(heading: str, body: str) -> str:
    return f"{printable(heading)}\n{textwrap.indent(printable(body), '    ')}\n"
