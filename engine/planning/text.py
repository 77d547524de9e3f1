"""A plan as `azr plan` prints it."""

from collections.abc import Iterator, Mapping

from engine.planning.plan import WORTHWHILE, Plan


def describe(plan: Plan) -> str:
    parts = [[f"Simulated: {plan.basis}."], _table(plan), _pace(plan), _memory(plan), _advice(plan)]
    paragraphs = ["\n".join(lines) for lines in parts]
    return "\n\n".join(filter(None, paragraphs))


def gigabytes(parts: Mapping[str, float]) -> str:
    """A total and its parts, all given in GB."""
    listed = ", ".join(f"{part} {size:.1f}" for part, size in parts.items() if size >= 0.05)
    return f"{sum(parts.values()):.1f} GB ({listed})"


def _table(plan: Plan) -> Iterator[str]:
    yield "placement  ranks  servers  width  step (s)  useful  bound (s)  limited by"
    for row in plan.splits:
        layout = f"{row.placement:<9}  {row.ranks:>5}  {row.servers:>7}  {row.tensor_parallel:>5}"
        figures = f"{row.step_seconds:>8.1f}  {row.useful_share:>6.0%}  {row.bounds[row.limit]:>9.1f}"
        yield f"{layout}  {figures}  {row.limit}"


def _pace(plan: Plan) -> Iterator[str]:
    best = plan.splits[0]
    minutes = plan.steps * best.step_seconds / 60
    duration = f"{minutes / 60:.1f} hours" if minutes >= 60 else f"{minutes:.1f} minutes"
    yield f"With the first, {plan.steps} steps take {duration}."
    yield f"{best.useful_share:.0%} of the node's time is useful work."
    yield f"The learner is busy {best.learner_busy:.0%} of the time."
    yield (
        f"The samplers make {best.sampled_tokens / best.step_seconds:,.0f} tokens/s, "
        f"{best.saturation:.0%} of saturation, and spend {best.sync_loss:.0%} of the time on syncs."
    )


def _memory(plan: Plan) -> Iterator[str]:
    if plan.cache_tokens is None:
        return
    yield f"A rank takes {gigabytes(plan.rank_gb)}."
    yield f"A sampler takes, of each of its GPUs, {gigabytes(plan.sampler_gb)}."
    yield f"It caches {plan.cache_tokens:,.0f} tokens, and runs up to {plan.max_running:,} samples."


def _advice(plan: Plan) -> Iterator[str]:
    best = plan.splits[0]
    for other in plan.lags:
        gain = best.step_seconds / other.step_seconds
        advice = f"{gain:.2f}x the steps an hour, on older samples" if gain > WORTHWHILE else "little"
        yield f"max_lag = {other.max_lag} would give {advice}."
    for change, other in plan.options.items():
        yield f"{change} would give {best.step_seconds / other.step_seconds:.2f}x the steps an hour."
    if more := plan.more_samples:
        gain = (more.trained_samples / more.step_seconds) / (best.trained_samples / best.step_seconds)
        yield f"Doubling selfplay.solver_samples would train {gain:.2f}x the samples in a GPU-hour."
