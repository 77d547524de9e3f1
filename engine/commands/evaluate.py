"""`azr eval`: scores a model, a run or ready answers."""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import structlog
from msgspec.structs import replace

from engine import config_file
from engine.config import Config
from engine.errors import AzrError
from engine.evaluation.answers import Answerer, Answers, read_answers
from engine.evaluation.scores import averages, score
from engine.evaluation.suites import Loaded, load_suite
from engine.messages import Weights
from engine.model.files import Adapter, holds_float32, read_adapter
from engine.model.folder import fetch
from engine.model.shape import Shape
from engine.model.tokenizer import Tokenizer
from engine.node.gpus import Gpu, visible_gpus
from engine.node.placement import place
from engine.node.precision import fastest_precision, settle_precision
from engine.node.restarts import Restarts
from engine.sampling.launch import Samplers
from engine.store import database
from engine.support.activity import Activity
from engine.support.concurrency import background
from sandbox import usable_cores


class Evaluation:
    """`note` takes a line for the user that is no result."""

    def __init__(
        self,
        model: str | None,
        entries: Sequence[str],
        overrides: Sequence[str],
        out: Path,
        note: Callable[[str], None],
    ) -> None:
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
        self._model = model
        self._out = out
        self._note = note
        # A run is asked in the style that it was trained in, and so is its baseline.
        stored = database.read_settings(Path(model)) if model and _is_run(model) else {}
        style = {
            key: stored[key] for key in ("selfplay.style", "selfplay.chat") if stored.get(key) is not None
        }
        self._config = config_file.build({"model": model or "none", **style}, overrides)
        self._suites = [load_suite(entry, self._config.evaluation.limit) for entry in entries]

    async def results(self, ready: Path | None, baseline: str | None) -> list[dict[str, Any]]:
        if (self._model is None) == (ready is None):
            raise AzrError("Name either a model or a run to score, or a file of --answers.")
        ours = (
            [read_answers(ready, loaded) for loaded in self._suites]
            if ready
            else await self._ask(str(self._model))
        )
        theirs = await self._ask(baseline) if baseline else None
        results = []
        settings = self._config.sandbox
        for index, loaded in enumerate(self._suites):
            base = await score(loaded, theirs[index], settings) if theirs else None
            results.append((await score(loaded, ours[index], settings)).figures(base))
        return [*results, *averages(results)]

    async def _ask(self, name: str) -> list[Answers]:
        model, weights, adapter = _locate(name)
        gpus = [] if self._config.device == "cpu" else visible_gpus()
        config = self._config
        if config.precision == "auto" and holds_float32(weights):
            config = replace(config, precision="float32")  # Rounding would lose much of what was learned.
        config = settle_precision(config, gpus)
        config = replace(config, learner=replace(config.learner, lora_rank=adapter.rank if adapter else 0))

        folder = self._folder(name, weights, config, gpus)
        self._note(f"Answers of {name} are kept in {folder}")
        placement = place(config, 0, [gpu.id for gpu in gpus], usable_cores())
        activity = Activity(0)
        activity.stage = "evaluating"
        tokenizer = Tokenizer(model, config.selfplay.chat)
        context = Shape.read(model).context
        with tempfile.TemporaryDirectory() as scratch:
            samplers = Samplers(
                config, model, placement, folder, Path(scratch), activity, Restarts(config.max_restarts)
            )
            async with background(lambda: activity.watch(config.stall_seconds)), samplers.open() as sampler:
                # The built-in sampler starts with the model's own weights.
                if adapter or config.sampler.backend == "sglang":
                    await sampler.load(Weights(0, str(weights), {}, adapter=adapter is not None))
                answerer = Answerer(config, tokenizer, context, partial(activity.sample, sampler))
                return [await answerer.answer(loaded, _file(folder, loaded)) for loaded in self._suites]

    def _folder(self, name: str, model: Path, config: Config, gpus: Sequence[Gpu]) -> Path:
        """Its name depends on all that shapes an answer, so that saved ones are never mixed up."""
        weights = [
            (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in model.glob("*.safetensors")
        ]
        play = config.selfplay
        settings = config.evaluation
        sampling = settings.samples, settings.temperature, settings.top_p, settings.max_tokens
        identity = (
            str(model),
            sorted(weights),
            sampling,
            play.style,
            play.chat,
            config.seed,
            config.sampler.backend,
        )
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:8]
        suffix = "" if config.dtype == fastest_precision(gpus) else f"-{config.dtype}"
        folder = self._out / f"{Path(name).resolve().name}-{digest}{suffix}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def _locate(name: str) -> tuple[Path, Path, Adapter | None]:
    """The folder of the whole model, that of the weights to score, and the adapter if they are one."""
    if _is_run(name):
        name = str(Path(name) / "model")
    folder = Path(name).expanduser()
    if adapter := read_adapter(folder):
        return fetch(adapter.base), folder.resolve(), adapter
    model = fetch(name)
    return model, model, None


def _is_run(name: str) -> bool:
    return (Path(name) / database.NAME).is_file()


def _file(folder: Path, loaded: Loaded) -> Path:
    return folder / f"{loaded.suite.name}.jsonl"
