"""Sums a finished step up in figures."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean

from msgspec import Struct

from engine.config import Precision
from engine.selfplay import programs
from engine.selfplay.batches import Outcome, Round
from engine.selfplay.episode import Proposal, Rollout
from engine.selfplay.reasons import Reason
from engine.selfplay.task import Task
from engine.store.records import ByBatch, StepSummary

_MEASURED_TASKS = 8  # of each kind, in a step
_BANDS = ("unsolved", "hard", "easy", "trivial")


class Conditions(Struct, kw_only=True):
    """What a step ran on, and how busy each part was."""

    precision: Precision
    peak_flops: float | None  # of all the learner's GPUs
    samplers: int
    useful_share: float
    busy_seconds: dict[str, float]
    bottleneck: str


def summarize(outcome: Outcome, conditions: Conditions, flags: Mapping[str, int]) -> StepSummary:
    """The step's summary. It is too slow for the event loop, since it measures programs."""
    rounds = outcome.rounds
    update = outcome.update
    batches = outcome.batches()
    proposals = [proposal for played in rounds.values() for proposal in _proposals(played)]
    solutions = [
        rollout for played in rounds.values() for episode in played.episodes for rollout in episode.solutions
    ]
    rollouts = [proposal.rollout for proposal in proposals] + solutions
    stats = {batch.name: update.stats[batch.name] for batch in batches if batch.name in update.stats}
    mfu = update.flops / update.busy_seconds / conditions.peak_flops if conditions.peak_flops else None

    def by_kind[T](figure: Callable[[Round], T]) -> dict[str, T]:
        return {kind: figure(played) for kind, played in rounds.items()}

    def by_batch(figure: Callable[[Rollout], float]) -> ByBatch:
        return {batch.name: fmean(map(figure, batch.rollouts)) for batch in batches}

    return StepSummary(
        step=outcome.step,
        seconds=outcome.seconds,
        max_lag=max(batch.lag(outcome.step) for batch in batches),
        precision=conditions.precision,
        valid_rate=_valid_share(proposals),
        new_task_rate=_mean(new for played in rounds.values() if played.proposer for new in played.new),
        learnable_share=_mean(0 < rate < 1 for played in rounds.values() for rate in _measured_rates(played)),
        distinct_share=_distinct_share(proposals),
        ignores_input_share=_mean(
            proposal.ignores_input for proposal in proposals if proposal.task or proposal.ignores_input
        ),
        valid=by_kind(lambda played: _valid_share(_proposals(played))),
        solve_rate=by_kind(_solve_rate),
        rejections=by_kind(_rejections),
        learnability=by_kind(_learnability),
        new_tasks=by_kind(lambda played: sum(played.new)),
        buffer_size=by_kind(lambda played: played.buffer_size),
        complexity=by_kind(lambda played: _measure(played, programs.cognitive_complexity)),
        edit_distance=by_kind(_edit_distance),
        comments=by_kind(lambda played: _measure(played, programs.comments)),
        answer_diversity=by_kind(_answer_diversity),
        reward={batch.name: fmean(batch.rewards) for batch in batches},
        reward_figures={batch.name: batch.figures for batch in batches if batch.figures},
        prompt_tokens=by_batch(lambda rollout: len(rollout.prompt)),
        response_tokens=by_batch(lambda rollout: len(rollout.completion.tokens)),
        truncated=by_batch(lambda rollout: rollout.completion.truncated),
        malformed=_malformed(rounds.values()),
        flags=dict(flags),
        loss={name: batch.loss for name, batch in stats.items()},
        entropy={name: batch.entropy for name, batch in stats.items()},
        clipped={name: batch.clipped for name, batch in stats.items()},
        mismatch={name: batch.mismatch for name, batch in stats.items()},
        kl={name: batch.kl for name, batch in stats.items()},
        fresh_mismatch=outcome.fresh_mismatch,
        grad_norm=update.grad_norm,
        learning_rate=update.learning_rate,
        sampled_tokens=sum(len(rollout.completion.tokens) for rollout in rollouts),
        trained_tokens=update.tokens,
        trained_flops=update.flops,
        learner_seconds=update.busy_seconds,
        sync_seconds=outcome.sync_seconds,
        mfu=mfu,
        useful_share=conditions.useful_share,
        busy_seconds=conditions.busy_seconds,
        bottleneck=conditions.bottleneck,
        samplers=conditions.samplers,
    )


def _proposals(played: Round) -> list[Proposal]:
    return [episode.proposal for episode in played.episodes if episode.proposal]


def _valid_share(proposals: Iterable[Proposal]) -> float | None:
    return _mean(proposal.task is not None for proposal in proposals)


def _solve_rate(played: Round) -> float:
    return fmean(bool(rollout.correct) for rollout in played.solver.rollouts)


def _rejections(played: Round) -> dict[str, int]:
    return dict(Counter(proposal.reason.value for proposal in _proposals(played) if proposal.reason))


def _malformed(rounds: Iterable[Round]) -> ByBatch:
    """The share of each batch's responses that could not be read."""
    shares = {}
    for played in rounds:
        if played.proposer:
            unread = [proposal.reason is Reason.FORMAT for proposal in _proposals(played)]
            shares[played.proposer.name] = fmean(unread)
        shares[played.solver.name] = fmean(rollout.correct is None for rollout in played.solver.rollouts)
    return shares


def _learnability(played: Round) -> dict[str, int]:
    """Valid tasks, by how many probes solved them."""
    counts = dict.fromkeys(_BANDS, 0)
    for rate in _measured_rates(played):
        counts[_band(rate)] += 1
    return counts


def _measured_rates(played: Round) -> list[float]:
    return [rate for episode in played.episodes if (rate := episode.measured_rate()) is not None]


def _distinct_share(proposals: Iterable[Proposal]) -> float | None:
    structures = [proposal.structure for proposal in proposals if proposal.structure is not None]
    return len(set(structures)) / len(structures) if structures else None


def _band(success_rate: float) -> str:
    if success_rate == 0:
        return "unsolved"
    if success_rate == 1:
        return "trivial"
    return "hard" if success_rate <= 0.5 else "easy"


def _measured(played: Round) -> list[tuple[Task, list[Task]]]:
    """A few valid tasks, with their references. Episodes are independent, so the first are a fair sample."""
    valid = [(proposal.task, proposal.references) for proposal in _proposals(played) if proposal.task]
    return valid[:_MEASURED_TASKS]


def _measure(played: Round, measure: Callable[[str], float]) -> float | None:
    return _mean(measure(task.program) for task, _ in _measured(played))


def _edit_distance(played: Round) -> float | None:
    return _mean(
        programs.edit_distance(task.program, [reference.program for reference in references])
        for task, references in _measured(played)
    )


def _answer_diversity(played: Round) -> float | None:
    outputs = [episode.task.outputs for episode in played.episodes if episode.task]
    return len(set(outputs)) / len(outputs) if outputs else None


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
