"""A finished step in figures, as the log, the database, the metrics and `azr inspect` have it."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from engine.messages import BatchStats
from engine.selfplay import programs
from engine.selfplay.batches import Outcome, Round

_SAMPLE = 8  # tasks of each kind whose programs are measured in a step
_LEARNABILITY = ("unsolved", "hard", "easy", "trivial")


def summarize(outcome: Outcome) -> dict[str, Any]:
    """Too slow for the event loop."""
    rounds = outcome.rounds
    update = outcome.update
    batches = outcome.batches()
    episodes = [episode for played in rounds.values() for episode in played.episodes]
    proposals = [episode.proposal for episode in episodes if episode.proposal]
    rollouts = [p.rollout for p in proposals] + [r for episode in episodes for r in episode.solutions]
    by_kind = {kind: _of_round(played) for kind, played in rounds.items()}
    return {
        "step": outcome.step,
        "seconds": outcome.seconds,
        "max_lag": max(batch.lag(outcome.step) for batch in batches),
        "valid_rate": _mean(proposal.task is not None for proposal in proposals),
        "new_task_rate": _mean(new for played in rounds.values() if played.proposer for new in played.new),
        "reward": {batch.name: fmean(batch.rewards) for batch in batches},
        "response_tokens": {b.name: fmean(len(r.completion.tokens) for r in b.rollouts) for b in batches},
        "prompt_tokens": {b.name: fmean(len(r.prompt) for r in b.rollouts) for b in batches},
        "truncated": {b.name: fmean(r.completion.truncated for r in b.rollouts) for b in batches},
        **{
            figure: {b.name: getattr(update.stats[b.name], figure) for b in batches if b.name in update.stats}
            for figure in BatchStats.__struct_fields__
        },
        **{
            figure: {kind: figures[figure] for kind, figures in by_kind.items()}
            for figure in next(iter(by_kind.values()))
        },
        "fresh_mismatch": outcome.fresh_mismatch,
        "grad_norm": update.grad_norm,
        "sampled_tokens": sum(len(rollout.completion.tokens) for rollout in rollouts),
        "trained_tokens": update.tokens,
        "trained_flops": update.flops,
        "learner_seconds": update.busy_seconds,
        "sync_seconds": outcome.sync_seconds,
    }


def _of_round(played: Round) -> dict[str, Any]:
    proposals = [episode.proposal for episode in played.episodes if episode.proposal]
    valid = [(p.task, p.references) for p in proposals if p.task]
    # Episodes are drawn independently, so the first few are a fair sample.
    sample = [(task.program, [other.program for other in shown]) for task, shown in valid[:_SAMPLE]]
    rates = [rate for episode in played.episodes if (rate := episode.success_rate()) is not None]
    bands = Counter(_LEARNABILITY[(rate > 0) + (rate > 0.5) + (rate == 1)] for rate in rates)
    return {
        "solve_rate": fmean(bool(rollout.correct) for rollout in played.solver.rollouts),
        "valid": _mean(proposal.task is not None for proposal in proposals),
        "rejections": dict(Counter(proposal.reason.value for proposal in proposals if proposal.reason)),
        "learnability": {band: bands[band] for band in _LEARNABILITY},
        "new_tasks": sum(played.new),
        "buffer_size": played.buffer_size,
        "complexity": _mean(programs.cognitive_complexity(program) for program, _ in sample),
        "edit_distance": _mean(programs.edit_distance(program, shown) for program, shown in sample),
        "comments": _mean(programs.comments(program) for program, _ in sample),
        "answer_diversity": len({task.outputs for task, _ in valid}) / len(valid) if valid else None,
    }


def _mean(values: Iterable[float]) -> float | None:
    return fmean(listed) if (listed := list(values)) else None
