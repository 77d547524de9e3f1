"""Records as text for a terminal, the same in a live run and in `azr inspect`."""

import json
import textwrap
from statistics import fmean

from engine.evaluation.result import Interval, SuiteScore
from engine.store.listing import Record
from engine.store.records import FlagRecord, RolloutRecord, StepSummary, TaskRecord


def printable(text: str) -> str:
    """The text with every control character but the newline spelled out, so that a terminal obeys none."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def record_text(record: Record) -> str:
    match record:
        case StepSummary():
            return step_line(record)
        case TaskRecord():
            return _task_text(record)
        case RolloutRecord():
            return _rollout_text(record)
        case FlagRecord():
            return _flag_text(record)


def step_line(summary: StepSummary) -> str:
    parts = [f"step {summary.step:<3} {summary.seconds:5.1f} s", f"lag {summary.max_lag}"]
    if summary.valid_rate is not None:
        parts.append(f"valid {summary.valid_rate:4.0%}")
        parts.append(f"new {summary.new_task_rate:4.0%}")
    parts.append(f"solved {fmean(summary.solve_rate.values()):4.0%}")
    parts.append(f"reward: {_role_rewards(summary)}")
    if flags := sum(summary.flags.values()):
        parts.append(f"{flags} flagged")
    if summary.grad_norm is None:
        parts.append("(update skipped: the gradient was not finite)")
    return "  ".join(parts)


def score_line(score: SuiteScore) -> str:
    parts = [f"{score.suite:<24} n {score.n:<4}"]
    for k, percent in score.pass_at.items():
        parts.append(f"pass@{k} {percent:5.1f}{_interval(score.intervals.get(k))}")
    if score.format_loss is not None:
        parts.append(f"no answer {score.format_loss:.1f}")
    if score.gain is not None:
        parts.append(f"baseline {score.baseline:5.1f}")
        parts.append(f"gain {score.gain:+5.1f}{_interval(score.gain_interval, sign='+')}")
    return "  ".join(parts)


def gain_line(score: SuiteScore) -> str:
    """A score that was taken during training, beside the starting policy's."""
    how = "greedy" if score.samples == 1 else "sampled"
    before_and_after = f"before {score.baseline:4.1f}%  after {score.pass_at[1]:4.1f}%"
    gain = f"gain {score.gain:+5.1f}{_interval(score.gain_interval, sign='+')}"
    return f"{score.suite:<26} {how:<7}  {before_and_after}  {gain}"


def _role_rewards(summary: StepSummary) -> str:
    means = []
    for role in ("propose", "solve"):
        rewards = [reward for batch, reward in summary.reward.items() if batch.endswith(role)]
        if rewards:
            means.append(f"{role} {fmean(rewards):+.2f}")
    return " ".join(means)


def _interval(ends: Interval | None, sign: str = "") -> str:
    return f" ({ends[0]:{sign}.1f} to {ends[1]:{sign}.1f})" if ends else ""


def _task_text(task: TaskRecord) -> str:
    heading = [_place(task), "new" if task.new else "repeated"]
    if task.success_rate is not None:
        heading.append(f"solved {task.success_rate:.0%}")
    body = [task.program]
    for arguments, output in zip(task.inputs, task.outputs, strict=True):
        body.append(f"f({arguments}) -> {output}")
    if task.message:
        body.append(f"message: {json.dumps(task.message, ensure_ascii=False)}")
    return _block(heading, "\n".join(body))


def _rollout_text(rollout: RolloutRecord) -> str:
    heading = [_place(rollout), f"{rollout.role} {rollout.probe}", rollout.verdict]
    if rollout.reward is not None:
        heading.append(f"reward {rollout.reward:+.2f}")
    heading.append(f"{rollout.tokens} tokens")
    return _block(heading, "(text not kept)" if rollout.text is None else rollout.text)


def _flag_text(flag: FlagRecord) -> str:
    return _block(
        [_place(flag), f"{flag.role} {flag.probe}", f"{flag.category}: {flag.matched!r}"], flag.text
    )


def _place(record: TaskRecord | RolloutRecord | FlagRecord) -> str:
    return f"step {record.step}  {record.kind} {record.episode}"


def _block(heading: list[str], body: str) -> str:
    return f"{printable('  '.join(heading))}\n{textwrap.indent(printable(body), '    ')}\n"
