"""A finished step in figures, as the log, the database and `azr inspect` have it."""

from collections import Counter
from statistics import fmean
from typing import Any

import msgspec

from engine.selfplay.batches import Outcome


def summarize(outcome: Outcome) -> dict[str, Any]:
    rounds, update = outcome.rounds, outcome.update
    batches = [batch for played in rounds.values() for batch in (played.proposer, played.solver)]
    episodes = [episode for played in rounds.values() for episode in played.episodes]
    rollouts = [rollout for e in episodes for rollout in (e.proposal.rollout, *e.solutions)]
    fits = {batch.name: msgspec.structs.asdict(update.fits[batch.name]) for batch in batches}
    return {
        "step": outcome.step,
        "seconds": outcome.seconds,
        "max_lag": max(batch.lag(outcome.step) for batch in batches),
        "valid_rate": fmean(episode.proposal.task is not None for episode in episodes),
        "new_task_rate": fmean(new for played in rounds.values() for new in played.new),
        "reward": {batch.name: fmean(batch.rewards) for batch in batches},
        "solve_rate": {
            kind: fmean(bool(r.correct) for r in played.solver.rollouts) for kind, played in rounds.items()
        },
        "new_tasks": {kind: sum(played.new) for kind, played in rounds.items()},
        "buffer_size": {kind: played.buffer_size for kind, played in rounds.items()},
        "rejections": dict(Counter(e.proposal.reason.value for e in episodes if e.proposal.reason)),
        "response_tokens": {b.name: fmean(len(r.completion.tokens) for r in b.rollouts) for b in batches},
        "truncated": {b.name: fmean(r.completion.truncated for r in b.rollouts) for b in batches},
        **{
            figure: {name: fit[figure] for name, fit in fits.items()}
            for figure in ("loss", "entropy", "clipped", "mismatch")
        },
        "grad_norm": update.grad_norm,
        "sampled_tokens": sum(len(rollout.completion.tokens) for rollout in rollouts),
        "trained_tokens": update.tokens,
        "learner_seconds": update.busy_seconds,
        "sync_seconds": outcome.sync_seconds,
    }
