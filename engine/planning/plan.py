"""`azr plan`: the best split of a node, what limits it, and what other settings would buy."""

import re
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from engine.config import Config
from engine.config_file import suggest
from engine.errors import AzrError
from engine.model import memory
from engine.model.folder import fetch_shape
from engine.model.shape import QWEN
from engine.node.gpus import CARDS, visible_gpus
from engine.planning.costs import CORE, LEARNER_MFU, Hardware, Workload, server_costs
from engine.planning.past import learn_from
from engine.planning.simulation import Prediction, Simulation
from engine.planning.split import rank_splits, with_split
from engine.store import database
from engine.support.files import read_json_lines

_WORTHWHILE = 1.1  # Advice must buy this much.


class Plan(Struct):
    """Every time in it is simulated. `splits` has the best first, and the lists after it vary that one."""

    basis: str
    steps: int
    step_seconds: float
    limit: str
    splits: list[Prediction]
    lags: list[Prediction]
    more_samples: Prediction | None
    rank_gb: dict[str, float]
    cache_tokens: float | None


class _Rate(Struct):
    name: str
    ours: float


def make_plan(
    config: Config, gpus: int | None, card: str | None, like: Path | None, rates: Path | None
) -> Plan:
    hardware, workload, basis = _gather(config, gpus, card, like, rates)
    if hardware.gpus > 1:
        splits = rank_splits(config, hardware, workload)
    else:
        only = with_split(config, config.learner.ranks or 1, config.sampler.servers, None)
        splits = [Simulation(only, hardware, workload).run()]
    best = splits[0]
    config = with_split(config, best.ranks, best.servers, best.tensor_parallel)
    lags = [
        Simulation(replace(config, max_lag=config.max_lag + more), hardware, workload).run()
        for more in (1, 2)
    ]
    play = config.selfplay
    more_samples = None
    if best.learner_busy < 1 / _WORTHWHILE and 2 * play.solver_samples <= play.probes:
        doubled = replace(config, selfplay=replace(play, solver_samples=2 * play.solver_samples))
        more_samples = Simulation(doubled, hardware, workload).run()
    parts = memory.rank_bytes(hardware.shape, config, best.ranks, play.longest) if hardware.gpus else {}
    cache = server_costs(config, hardware).cache_tokens if hardware.gpus else None
    rank_gb = {part: size / 1e9 for part, size in parts.items()}
    return Plan(
        basis, config.steps, best.step_seconds, best.limit, splits, lags, more_samples, rank_gb, cache
    )


def _gather(
    config: Config, count: int | None, name: str | None, like: Path | None, rates: Path | None
) -> tuple[Hardware, Workload, str]:
    known = re.fullmatch(r"Qwen/Qwen2\.5(?:-Coder)?-([\d.]+B)(?:-Instruct)?", config.model)
    shape = QWEN[known[1]] if known and known[1] in QWEN else fetch_shape(config.model)
    if name and name not in CARDS:
        raise AzrError(f"azr has no figures for the card {name}.{suggest(name, list(CARDS))}")
    visible = [] if config.device == "cpu" else visible_gpus()
    if like and not (visible or count or name or any(step["mfu"] for step in database.read_steps(like))):
        hardware = Hardware(shape, CORE, 0, CORE.flops)
        basis = "CPU"
    else:
        card = CARDS[name] if name else (visible[0].card if visible else None) or CARDS["H100"]
        hardware = Hardware(shape, card, count or len(visible) or 8, LEARNER_MFU * card.flops)
        basis = f"{hardware.gpus} x {next(name for name in CARDS if CARDS[name] == card)}"
        if hardware.gpus == 1:
            raise AzrError(
                "On one GPU the sampler and the learner take turns, and there is no split to plan."
            )
    if like:
        return *learn_from(like, hardware), f"{basis}, with lengths and rates from {like}"
    if rates:
        measured = [
            line.ours for _, line in read_json_lines(rates, _Rate) if line.name.startswith("learner-gpu")
        ]
        if not measured:
            raise AzrError(f"{rates} has no line from `python -m bench learner-gpu --json`.")
        hardware.learner_flops = min(measured) / 100 * hardware.card.flops
    mfu = f"{'a measured' if rates else 'an assumed'} {hardware.learner_flops / hardware.card.flops:.0%} MFU"
    return hardware, Workload(), f"{basis} by its datasheet, with {mfu} and default lengths"


def describe(plan: Plan) -> str:
    best = plan.splits[0]
    lines = [f"Simulated: {plan.basis}.", "", "ranks  servers  width  step (s)  bound (s)  limited by"]
    lines += [
        f"{p.ranks:>5}  {p.servers:>7}  {p.tensor_parallel:>5}  {p.step_seconds:>8.1f}"
        f"  {p.bounds[p.limit]:>9.1f}  {p.limit}"
        for p in plan.splits
    ]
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
        gain = more.trained_samples / more.step_seconds / (best.trained_samples / best.step_seconds)
        lines.append(f"Doubling selfplay.solver_samples would train {gain:.2f}x the samples in a GPU-hour.")
    return "\n".join(lines)
