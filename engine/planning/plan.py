"""`azr plan`: the best split of a node, what limits it, and what other settings would buy."""

import re
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from engine.config import Config
from engine.errors import AzrError, suggest
from engine.model import memory
from engine.model.folder import fetch_shape
from engine.model.shape import QWEN, Shape
from engine.node.gpus import CARDS, usable_gpus
from engine.planning.costs import CORE, LEARNER_MFU, Hardware, Workload, server_costs
from engine.planning.past import learn_from
from engine.planning.simulation import Prediction, Simulation
from engine.planning.split import rank_splits, with_split
from engine.store.run import Run
from engine.support.files import read_json_lines

_WORTHWHILE = 1.1  # Advice must buy this much.
_USUAL_GPUS = 8
_USUAL_CARD = "H100"


class Plan(Struct, kw_only=True):
    """A simulated run. `splits` has the best first, and `lags` and `more_samples` vary that one."""

    basis: str
    steps: int
    step_seconds: float
    limit: str
    splits: list[Prediction]
    lags: list[Prediction]
    more_samples: Prediction | None
    rank_gb: dict[str, float]
    cache_tokens: float | None


class _BenchLine(Struct):
    name: str
    ours: float


def make_plan(
    config: Config, gpus: int | None, card: str | None, like: Run | None, rates: Path | None
) -> Plan:
    """Simulates the run, with lengths and rates from a past run, from a benchmark, or else assumed."""
    hardware, basis = _hardware(config, gpus, card, like)
    workload = Workload()
    if like:
        hardware, workload = learn_from(like, hardware)
        basis += f", with lengths and rates from {like.name}"
    else:
        mfu = _measured_mfu(rates) if rates else LEARNER_MFU
        hardware.learner_flops = mfu * hardware.card.flops
        source = "a measured" if rates else "an assumed"
        basis += f" by its datasheet, with {source} {mfu:.0%} MFU and default lengths"

    def simulate(variant: Config) -> Prediction:
        return Simulation(variant, hardware, workload).run()

    if hardware.gpus:
        splits = rank_splits(config, hardware, workload)
    else:
        splits = [simulate(with_split(config, config.learner.ranks or 1, config.sampler.servers, width=None))]
    best = splits[0]
    config = with_split(config, best.ranks, best.servers, best.tensor_parallel)

    play = config.selfplay
    more_samples = None
    if best.learner_busy < 1 / _WORTHWHILE and 2 * play.solver_samples <= play.probes:
        more_samples = simulate(
            replace(config, selfplay=replace(play, solver_samples=2 * play.solver_samples))
        )
    rank_bytes = memory.rank_bytes(hardware.shape, config, best.ranks, play.longest) if hardware.gpus else {}
    return Plan(
        basis=basis,
        steps=config.steps,
        step_seconds=best.step_seconds,
        limit=best.limit,
        splits=splits,
        lags=[simulate(replace(config, max_lag=config.max_lag + more)) for more in (1, 2)],
        more_samples=more_samples,
        rank_gb={part: size / 1e9 for part, size in rank_bytes.items()},
        cache_tokens=server_costs(config, hardware).cache_tokens if hardware.gpus else None,
    )


def _hardware(config: Config, count: int | None, name: str | None, like: Run | None) -> tuple[Hardware, str]:
    """The hardware to plan for, and its description."""
    shape = _shape(config.model)
    if name and name not in CARDS:
        raise AzrError(f"azr has no figures for the card {name}.{suggest(name, CARDS)}")
    visible = usable_gpus(config)
    if like and not (visible or count or name or any(step.mfu for step in like.steps())):
        return Hardware(shape, CORE, gpus=0, learner_flops=CORE.flops), "CPU"
    count = count or len(visible) or _USUAL_GPUS
    if count == 1:
        raise AzrError("On one GPU the sampler and the learner take turns, and there is no split to plan.")
    if not name:
        seen = visible[0].card if visible else None
        name = next((known for known, card in CARDS.items() if card == seen), _USUAL_CARD)
    card = CARDS[name]
    return Hardware(shape, card, count, learner_flops=LEARNER_MFU * card.flops), f"{count} x {name}"


def _shape(model: str) -> Shape:
    """The model's sizes. Those of the paper's models need no download."""
    qwen = re.fullmatch(r"Qwen/Qwen2\.5(?:-Coder)?-([\d.]+B)(?:-Instruct)?", model)
    return QWEN[qwen[1]] if qwen and qwen[1] in QWEN else fetch_shape(model)


def _measured_mfu(rates: Path) -> float:
    lines = [line for _, line in read_json_lines(rates, _BenchLine) if line.name.startswith("learner-gpu")]
    if not lines:
        raise AzrError(f"{rates} has no line from `python -m bench learner-gpu --json`.")
    return min(line.ours for line in lines) / 100


def describe(plan: Plan) -> str:
    """The plan as `azr plan` prints it."""
    best = plan.splits[0]
    lines = [f"Simulated: {plan.basis}.", "", "ranks  servers  width  step (s)  bound (s)  limited by"]
    for split in plan.splits:
        layout = f"{split.ranks:>5}  {split.servers:>7}  {split.tensor_parallel:>5}"
        times = f"{split.step_seconds:>8.1f}  {split.bounds[split.limit]:>9.1f}"
        lines.append(f"{layout}  {times}  {split.limit}")
    lines += [
        "",
        f"With the first, {plan.steps} steps take {plan.steps * best.step_seconds / 3600:.1f} hours.",
        f"The learner is busy {best.learner_busy:.0%} of the time.",
        f"The samplers make {best.sampled_tokens / best.step_seconds:,.0f} tokens/s, "
        f"{best.saturation:.0%} of saturation, and lose {best.sync_loss:.0%} of their time to syncs.",
    ]
    if plan.cache_tokens:
        parts = ", ".join(f"{part} {size:.1f}" for part, size in plan.rank_gb.items())
        lines.append(f"A rank peaks at {sum(plan.rank_gb.values()):.0f} GB ({parts}).")
        lines.append(f"A server caches {plan.cache_tokens:,.0f} tokens.")
    for other in plan.lags:
        gain = best.step_seconds / other.step_seconds
        advice = f"{gain:.2f}x the steps an hour, on older samples" if gain > _WORTHWHILE else "little"
        lines.append(f"max_lag = {other.max_lag} would give {advice}.")
    if more := plan.more_samples:
        gain = (more.trained_samples / more.step_seconds) / (best.trained_samples / best.step_seconds)
        lines.append(f"Doubling selfplay.solver_samples would train {gain:.2f}x the samples in a GPU-hour.")
    return "\n".join(lines)
