"""What lag and the loss do to learning: real runs of a tiny model, scored on questions new to it."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import msgspec
import trio

import azr
from bench.pretraining import pretrain
from bench.timing import Measurement
from engine import config_file
from engine.config import Config
from engine.evaluation.answers import Answerer
from engine.evaluation.families import generate, read_families
from engine.evaluation.scores import grade_suite
from engine.evaluation.suite import LoadedSuite
from engine.evaluation.suites import load_suites
from engine.messages import Weights
from engine.model.survey import read_shape
from engine.model.tokenizer import Tokenizer
from engine.node.memory_plan import cpu_plan
from engine.node.placement import Devices
from engine.sampling.builtin.client import open_builtin
from sandbox import usable_cores

_CONFIG = Path(__file__).with_name("learning.toml")
_FAMILIES = Path(__file__).with_name("tuning.toml")
_SEEDS = (1, 2, 3)
_LOSSES: dict[str, dict[str, object]] = {"clipped": {}, "decoupled": {"learner.importance_cap": 2}}
_VARIANTS: dict[str, dict[str, object]] = {
    **{f"lag-{lag}-{name}": {"max_lag": lag, **loss} for name, loss in _LOSSES.items() for lag in (0, 2, 8)},
    "shuffled": {"max_lag": 2, "rewards.custom": "bench.shuffled:reward", **_LOSSES["decoupled"]},
}


class _Point(NamedTuple):
    """A run's pass@1 in percent, after so many steps and seconds."""

    steps: int
    seconds: float
    score: float


def run() -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = folder / "model"
        config = config_file.load(str(_CONFIG), {"model": str(model)})
        families = read_families(_FAMILIES)
        held_out = [msgspec.structs.replace(line, message=None) for line in generate(families, rounds=2)]
        (folder / "tasks.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(held_out))
        [suite] = load_suites([f"tasks={folder}/tasks.jsonl"], config)
        pretrain(model, families, config.selfplay, unseen=held_out)
        [before] = trio.run(_score, config, suite, [model])
        for variant, settings in _VARIANTS.items():
            runs = [
                azr.train(
                    _CONFIG, folder / f"{variant}-{seed}", {"model": str(model), "seed": seed, **settings}
                )
                for seed in _SEEDS
            ]
            yield _measurement(variant, before, _curves(config, suite, runs))


def _curves(config: Config, suite: LoadedSuite, runs: Sequence[azr.Run]) -> list[list[_Point]]:
    """Each run's score at each checkpoint. They are scored afterward, which leaves the runs' times alone."""
    exports = {(run, steps): run.path / f"export-{steps}" for run in runs for steps in run.checkpoints()}
    for (run, steps), folder in exports.items():
        azr.export(run, folder, step=steps)
    scores = dict(zip(exports, trio.run(_score, config, suite, list(exports.values())), strict=True))
    return [_curve(run, scores) for run in runs]


def _curve(run: azr.Run, scores: Mapping[tuple[azr.Run, int], float]) -> list[_Point]:
    seconds = [step.seconds for step in run.steps()]
    return [_Point(steps, sum(seconds[:steps]), scores[run, steps]) for steps in sorted(run.checkpoints())]


async def _score(config: Config, suite: LoadedSuite, models: Sequence[Path]) -> list[float]:
    """Each model's pass@1, through one sampler."""
    base = Path(config.model)
    shape = read_shape(base)
    cores = Devices(gpus=[], threads=usable_cores())
    scores = []
    async with open_builtin(config, base, [cores], cpu_plan(config, shape).sampler, base.parent) as sampler:
        answerer = Answerer(config, Tokenizer(base, chat=False), shape.context, sampler.sample)
        for model in models:
            await sampler.load(Weights(0, str(model), {}))
            verdicts = await grade_suite(suite, await answerer.answer(suite), config.sandbox)
            scores.append(verdicts.score().pass_at[1])
    return scores


def _measurement(variant: str, before: float, curves: Sequence[Sequence[_Point]]) -> Measurement:
    """The mean over seeds of the last score, with the whole curve and each seed's end as a note."""
    means = [
        _Point(
            points[0].steps, fmean(point.seconds for point in points), fmean(point.score for point in points)
        )
        for points in zip(*curves, strict=True)
    ]
    path = ", ".join(f"{point.score:.1f} at step {point.steps} ({point.seconds:.0f} s)" for point in means)
    ends = ", ".join(f"{curve[-1].score:.1f}" for curve in curves)
    return Measurement(
        variant, "% pass@1, after against before", means[-1].score, before, note=f"{path}; by seed {ends}"
    )
