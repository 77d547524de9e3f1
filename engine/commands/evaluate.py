"""`azr eval`: scores a model, a run or ready answers."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from engine import config_file
from engine.commands.run_model import latest_model
from engine.config import Config
from engine.config_file import Overrides
from engine.errors import AzrError
from engine.evaluation.answers import Answerer, Answers, read_answers
from engine.evaluation.result import SuiteScore
from engine.evaluation.scores import averages, grade_suite
from engine.evaluation.suite import LoadedSuite
from engine.evaluation.suites import load_suites, names_tasks
from engine.messages import ModelSource, SamplerBudget, Weights
from engine.model.files import AdapterInfo, holds_float32, read_adapter
from engine.model.folder import fetch_shape, locate
from engine.model.shape import Shape
from engine.model.survey import read_shape
from engine.model.tokenizer import Tokenizer
from engine.node.driver import check_driver
from engine.node.gpus import Gpu, usable_gpus
from engine.node.memory_plan import GpuMemory, cpu_plan
from engine.node.placement import Placement, place
from engine.node.precision import settle_precision
from engine.node.restarts import Restarts
from engine.sampling.backend import settle_backend_here, suit_backend
from engine.sampling.launch import open_sampler
from engine.selfplay.user_code import locating_user_errors
from engine.store.database import is_run
from engine.store.run import RunLike, open_run
from engine.support.activity import Activity
from engine.support.concurrency import background
from engine.support.threads import run_in_thread
from sandbox import usable_cores

# The beginnings of the keys that are taken from a run: for any suite, and for a file of tasks too.
_STYLE_KEYS = ("selfplay.style", "selfplay.chat", "selfplay.prompts")
_TASK_KEYS = ("selfplay.", "sandbox.")


def evaluate(
    model: RunLike | None,
    suites: Sequence[str] | str,
    overrides: Overrides = (),
    *,
    baseline: RunLike | None = None,
    answers: Path | str | None = None,
    samples: int | None = None,
    limit: int | None = None,
    out: Path | str = "evals",
    on_folder: Callable[[str, Path], object] | None = None,
) -> list[SuiteScore]:
    """Returns a score for each suite, and then the paper's averages if all of their suites are there.

    Args:
        model: A Hugging Face id, a model or adapter folder, or a run. None, with `answers`.
        suites: Each is NAME, or NAME=FILE to read the problems from a file. tasks=FILE scores your own tasks.
        overrides: Settings by dotted key, such as {"sampler.backend": "sglang"}.
        baseline: Another model or run to compare with.
        answers: JSON Lines of id and answer or response, to score in place of a model's.
        samples: Answers to each problem, for pass@k. By default one, greedy.
        limit: Score only the first problems of each suite.
        out: Where answers are saved. The same call resumes from them.
        on_folder: Called with each model's name and the folder of its answers, before it is asked.
    """
    if (model is None) == (answers is None):
        raise AzrError("Name either a model or a run to score, or a file of --answers.")
    if answers and samples and baseline is None:
        raise AzrError("--samples asks a model for more answers. In --answers, each line is one sample.")
    entries = [suites] if isinstance(suites, str) else suites
    config = _config(model, overrides, samples, limit, has_tasks=any(map(names_tasks, entries)))
    with locating_user_errors():
        loaded = load_suites(entries, config)
    ready = (
        [read_answers(Path(answers), suite, config.selfplay.style) for suite in loaded] if answers else None
    )
    models = {os.fspath(name): _model_of(name, Path(out)) for name in (model, baseline) if name is not None}
    gpus = []
    if models:
        gpus = usable_gpus(config)  # Once: a sampler that has just ended may hold its memory a little longer.
        if gpus and not config.sampler.urls:
            check_driver(gpus)
        config = _with_backend(replace(config, placement="split"), models.values(), gpus)
    sources = {name: locate(found) for name, found in models.items()}
    config = _with_precision(config, list(sources.values()), gpus)

    def ask(name: RunLike) -> list[Answers]:
        source = sources[os.fspath(name)]
        folder = Path(out) / _folder_name(name, source, config)
        folder.mkdir(parents=True, exist_ok=True)
        if on_folder:
            on_folder(os.fspath(name), folder)
        return run_in_thread(partial(_ask, config, source, loaded, folder, gpus))

    with locating_user_errors():
        ours = ask(model) if model is not None else ready
        assert ours is not None
        theirs = ask(baseline) if baseline is not None else None
        scores = run_in_thread(partial(_score, config, loaded, ours, theirs))
    return [*scores, *averages(scores)]


def _config(
    model: RunLike | None, overrides: Overrides, samples: int | None, limit: int | None, has_tasks: bool
) -> Config:
    settings: dict[str, object] = {"model": "none"}
    if model is not None and is_run(Path(model).expanduser()):
        # A run is asked as it was trained, and so is its baseline.
        kept = _STYLE_KEYS + _TASK_KEYS if has_tasks else _STYLE_KEYS
        trained = config_file.values(open_run(model).config)
        settings |= {key: value for key, value in trained.items() if key.startswith(kept)}
    chosen = config_file.by_key(overrides)
    if samples is not None:
        chosen["evaluation.samples"] = samples
    if limit is not None:
        chosen["evaluation.limit"] = limit
    return config_file.build(settings, chosen)


def _model_of(name: RunLike, out: Path) -> str:
    """The Hugging Face id or the folder that a name stands for."""
    if is_run(Path(name).expanduser()):
        return str(latest_model(open_run(name), out))
    return os.fspath(name)


def _with_backend(config: Config, models: Iterable[str], gpus: Sequence[Gpu]) -> Config:
    """The config with one sampler that is right for all the models. No weights are downloaded."""
    for model in models:
        adapter = read_adapter(Path(model).expanduser())
        shape = fetch_shape(adapter.base, adapter.revision) if adapter else fetch_shape(model)
        config = replace(config, sampler=suit_backend(_with_adapter(config, adapter), shape).sampler)
    return settle_backend_here(config, gpus)


def _with_adapter(config: Config, adapter: AdapterInfo | None) -> Config:
    return replace(config, learner=replace(config.learner, lora_rank=adapter.rank if adapter else 0))


def _weights(source: ModelSource) -> Path:
    """The folder of the weights that are scored."""
    return Path(source.adapter or source.folder)


def _with_precision(config: Config, sources: Sequence[ModelSource], gpus: Sequence[Gpu]) -> Config:
    """The config with one precision for all the models, so that a gain owes nothing to a change of it."""
    if config.precision == "auto" and any(holds_float32(_weights(source)) for source in sources):
        return replace(config, precision="float32")  # Rounding would lose much of what was learned.
    return settle_precision(config, gpus)


def _folder_name(name: RunLike, source: ModelSource, config: Config) -> str:
    """A name for saved answers. It depends on all that shapes one, so that they are never mixed up."""
    weights = _weights(source)
    files = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in weights.glob("*.safetensors")
    ]
    play = config.selfplay
    identity = (
        str(weights),
        sorted(files),
        config.evaluation.sampling,
        play.style,
        play.chat,
        config.seed,
        config.sampler.backend,
    )
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:8]
    suffix = "-float32" if config.dtype == "float32" else ""
    return f"{Path(name).resolve().name}-{digest}{suffix}"


async def _ask(
    config: Config, source: ModelSource, suites: Sequence[LoadedSuite], folder: Path, gpus: Sequence[Gpu]
) -> list[Answers]:
    """Starts a sampler for the model, and gets its answers to each suite."""
    model = Path(source.folder)
    adapter = read_adapter(_weights(source))
    config = _with_adapter(config, adapter)
    shape = read_shape(model)
    placement, budget = _place_samplers(config, shape, gpus)
    tokenizer = Tokenizer(model, config.selfplay.chat)
    activity = Activity()
    activity.stage = "evaluating"
    restarts = Restarts(config.max_restarts, activity)
    with tempfile.TemporaryDirectory() as scratch:
        async with (
            background(partial(activity.watch_for_stall, config.stall_seconds)),
            open_sampler(
                config,
                model,
                placement,
                budget,
                logs=folder,
                scratch=Path(scratch),
                activity=activity,
                restarts=restarts,
            ) as sampler,
        ):
            # The built-in sampler starts with the model's own weights.
            if adapter or config.sampler.backend == "sglang":
                await sampler.load(Weights(0, str(_weights(source)), {}, adapter=adapter is not None))
            answerer = Answerer(config, tokenizer, shape.context, sampler.sample)
            answers = [await answerer.answer(suite, folder / f"{suite.name}.jsonl") for suite in suites]
    return answers


def _place_samplers(config: Config, shape: Shape, gpus: Sequence[Gpu]) -> tuple[Placement, SamplerBudget]:
    """Gives samplers each of the GPUs that has room for one, or else all the cores."""

    def place_on(chosen: Sequence[Gpu]) -> Placement:
        return place(config, ranks=0, gpus=[gpu.id for gpu in chosen], cores=usable_cores())

    if not gpus or config.sampler.urls:
        return place_on(gpus), cpu_plan(config, shape).sampler
    needed = GpuMemory(config, shape, place_on(gpus)).least()
    with_room = [gpu for gpu in gpus if gpu.free >= needed]
    if not with_room:
        raise AzrError(
            f"Sampling from this model needs {needed / 1e9:.1f} GB free on a GPU, and the most is "
            f"{max(gpu.free for gpu in gpus) / 1e9:.1f}. Lower selfplay.max_response_tokens or, with SGLang, "
            "raise sampler.tensor_parallel."
        )
    placement = place_on(with_room)
    return placement, GpuMemory(config, shape, placement).plan(min(gpu.free for gpu in with_room)).sampler


async def _score(
    config: Config, suites: Sequence[LoadedSuite], ours: Sequence[Answers], theirs: Sequence[Answers] | None
) -> list[SuiteScore]:
    scores = []
    for index, suite in enumerate(suites):
        baseline = await grade_suite(suite, theirs[index], config.sandbox) if theirs else None
        verdicts = await grade_suite(suite, ours[index], config.sandbox)
        scores += verdicts.scores(baseline)
    return scores
