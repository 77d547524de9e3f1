"""`azr plan`: the best way to share a node, what limits it, and what other settings would buy."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from engine.config import Config
from engine.errors import AzrError
from engine.model.folder import fetch_shape
from engine.node.gpus import Gpu, usable_gpus
from engine.planning.choice import weigh_layouts
from engine.planning.costs import LEARNER_MFU, Hardware
from engine.planning.hardware import named_node, this_node
from engine.planning.parallel import run_all
from engine.planning.past import learn_from
from engine.planning.simulation import Prediction, Simulation
from engine.planning.workload import Workload
from engine.sampling.backend import NO_BFLOAT16, NO_GPU, settle_backend, sglang_obstacle, suit_backend
from engine.store.run import Run
from engine.support.files import read_json_lines

WORTHWHILE = 1.1  # Advice must buy this much.
FP8_CACHE = ("--kv-cache-dtype", "fp8_e4m3")


class Plan(Struct, kw_only=True):
    """A simulated run. `splits` has each layout that was weighed. The rest is about the first of them."""

    basis: str
    steps: int
    placement: str
    step_seconds: float
    useful_share: float
    limit: str
    splits: list[Prediction]
    lags: list[Prediction]
    more_samples: Prediction | None
    options: dict[str, Prediction]  # by the setting that would be changed
    rank_gb: dict[str, float]
    sampler_gb: dict[str, float]
    cache_tokens: float | None
    max_running: int


class _BenchLine(Struct):
    name: str
    ours: float


def make_plan(
    config: Config,
    *,
    gpus: int | None,
    card: str | None,
    memory_gb: float | None,
    like: Run | None,
    rates: Path | None,
) -> Plan:
    """Simulates the run, with lengths and rates from a past run, from a benchmark, or else assumed."""
    shape = fetch_shape(config.model)
    visible = usable_gpus(config)
    if like and not (visible or gpus or card or memory_gb or any(step.mfu for step in like.steps())):
        hardware = this_node(shape, gpus=[], memory=0)
        basis = "CPU"
    else:
        hardware, basis = named_node(shape, visible, gpus, card, memory_gb)
    config = _with_backend(suit_backend(config, shape), hardware, [] if card else visible)
    if hardware.gpus and config.sampler.backend == "builtin":
        basis += ", on the built-in sampler"
    if config.precision == "auto" and like and not hardware.gpus:
        config = replace(config, precision=like.config.dtype)
    elif config.precision == "auto" and not hardware.card.has_bfloat16:
        config = replace(config, precision="float32")

    workload = Workload()
    if like:
        hardware, workload = learn_from(like, hardware)
        basis += f", with lengths and rates from {like.name}"
    else:
        mfu = _measured_mfu(rates) if rates else LEARNER_MFU
        hardware.learner_flops = mfu * hardware.card.flops
        source = "a measured" if rates else "an assumed"
        basis += f", by its datasheet, with {source} {mfu:.0%} MFU and default lengths"
    if not shape.has_cost_model:
        basis += (
            ". There is no cost model for this architecture: the memory is its own, but the times are those "
            "of a dense model on the packed path, and are too short"
        )
    return _plan(config, hardware, workload, basis)


def _with_backend(config: Config, hardware: Hardware, visible: Sequence[Gpu]) -> Config:
    """The config with the sampler that a run would get. Another node is taken to have SGLang installed."""
    if not hardware.gpus:
        return settle_backend(config, NO_GPU)
    if hardware.card.has_bfloat16:
        return settle_backend(config, sglang_obstacle(config, visible) if visible else None)
    return settle_backend(replace(config, sampler=replace(config.sampler, backend="auto")), NO_BFLOAT16)


def _plan(asked: Config, hardware: Hardware, workload: Workload, basis: str) -> Plan:
    weighed = weigh_layouts(asked, hardware, workload)
    config, best = weighed[0]
    memory = hardware.plan_memory(config)
    lags = _more_lag(config, hardware)
    options = dict(_options(config, hardware))
    more_samples = _more_samples(config, best)
    variants = [*lags, *options.values(), *more_samples]
    predictions = iter(run_all([Simulation(variant, hardware, workload) for variant in variants]))
    return Plan(
        basis=basis,
        steps=config.steps,
        placement=best.placement,
        step_seconds=best.step_seconds,
        useful_share=best.useful_share,
        limit=best.limit,
        splits=[entry.prediction for entry in weighed],
        lags=[next(predictions) for _ in lags],
        options={change: next(predictions) for change in options},
        more_samples=next(predictions, None),
        rank_gb={part: size / 1e9 for part, size in memory.rank_parts.items()},
        sampler_gb={part: size / 1e9 for part, size in memory.sampler_parts.items()},
        cache_tokens=memory.sampler.cache_tokens if hardware.gpus else None,
        max_running=memory.sampler.max_running,
    )


def _more_lag(config: Config, hardware: Hardware) -> list[Config]:
    """The next two lags, if the adapters that they take would fit."""
    lagged = [replace(config, max_lag=config.max_lag + more) for more in (1, 2)]
    return [variant for variant in lagged if hardware.least_memory(variant) <= hardware.card.memory]


def _more_samples(config: Config, predicted: Prediction) -> list[Config]:
    """The config with twice the solver's samples, if there are as many probes and the learner has time."""
    play = config.selfplay
    if predicted.learner_busy >= 1 / WORTHWHILE or 2 * play.solver_samples > play.probes:
        return []
    return [replace(config, selfplay=replace(play, solver_samples=2 * play.solver_samples))]


def _options(config: Config, hardware: Hardware) -> Iterator[tuple[str, Config]]:
    """Settings that could be faster, and that azr never chooses by itself."""
    play = config.selfplay
    sampler = config.sampler
    half = play.probes // 2
    if half >= max(2, play.solver_samples):
        yield f"selfplay.probes = {half}", replace(config, selfplay=replace(play, probes=half))
    if hardware.gpus and sampler.backend == "sglang" and FP8_CACHE[0] not in " ".join(sampler.flags):
        flags = (*sampler.flags, *FP8_CACHE)
        yield "An FP8 cache", replace(config, sampler=replace(sampler, flags=flags))
    can_take_turns = not (config.learner.launcher or sampler.sync == "broadcast")
    if not hardware.gpus and not config.takes_turns and can_take_turns:
        yield 'placement = "turns"', replace(config, placement="turns")


def _measured_mfu(rates: Path) -> float:
    lines = [line for _, line in read_json_lines(rates, _BenchLine) if line.name.startswith("learner-gpu")]
    if not lines:
        raise AzrError(f"{rates} has no line from `python -m bench learner-gpu --json`.")
    return min(line.ours for line in lines) / 100
