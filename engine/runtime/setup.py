"""All that can be read and checked before a process starts, so that a mistake leaves no run directory."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from engine.config import Config
from engine.errors import AzrError
from engine.evaluation.suite import LoadedSuite
from engine.evaluation.suites import load_suites
from engine.messages import LearnerSetup, ModelSource
from engine.model.folder import fetch_tokenizer, locate_whole
from engine.model.shape import Shape
from engine.model.survey import read_shape
from engine.model.tokenizer import Tokenizer
from engine.runtime.fitting import Node, fit_to_node
from engine.sampling.agreement import check_tokens
from engine.selfplay.batches import Scorer
from engine.selfplay.kinds import KINDS
from engine.selfplay.oversight import Screen
from engine.selfplay.plugins import load_kinds
from engine.selfplay.task import Kind
from engine.selfplay.task_file import Entry, read_seeds


@dataclass(frozen=True)
class Rules:
    """What is played, and how it is scored, screened and evaluated."""

    kinds: dict[str, Kind]
    scorer: Scorer
    seeds: list[Entry]
    screen: Screen
    suites: list[LoadedSuite]


@dataclass(frozen=True)
class StartingModel:
    """The model that a run starts from."""

    source: ModelSource
    shape: Shape
    tokenizer: Tokenizer

    @property
    def folder(self) -> Path:
        return Path(self.source.folder)


@dataclass(frozen=True)
class RunSetup:
    """A run, ready to start. `config` has its sampler, its precision and its layout settled."""

    config: Config
    rules: Rules
    model: StartingModel
    node: Node

    def for_learner(
        self, snapshots: Path, scratch: Path, checkpoints: Path, version: int = 0, resume: Path | None = None
    ) -> LearnerSetup:
        return LearnerSetup(
            config=self.config,
            model=self.model.source,
            snapshots=str(snapshots),
            scratch=str(scratch),
            checkpoints=str(checkpoints),
            check_tokens=check_tokens(self.model.tokenizer, self.config),
            version=version,
            resume=str(resume) if resume else None,
            budget=self.node.memory.rank,
        )


def set_up(config: Config, on_fitted: Callable[[Config, Node], object] | None = None) -> RunSetup:
    """Reads the user's files, fits the run to the hardware and then fetches the model, or raises."""
    rules = _read_rules(config)
    config, node = fit_to_node(config)
    _require_suitable(config, node.hardware.shape)
    if on_fitted:
        on_fitted(config, node)
    return RunSetup(config, rules, _fetch_model(config), node)


def _read_rules(config: Config) -> Rules:
    kinds = load_kinds(config.selfplay)
    files = map(Path, config.selfplay.seed_files)
    return Rules(
        kinds=kinds,
        scorer=Scorer(config),
        seeds=[entry for file in files for entry in read_seeds(file, KINDS | kinds)],
        screen=Screen(config.oversight),
        suites=load_suites(config.evaluation.suites, config),
    )


def _require_suitable(config: Config, shape: Shape) -> None:
    if config.learner.lora_rank and not shape.adapter_parameters(1):
        raise AzrError(f"{config.model} has no linear layers for LoRA to adapt. Set learner.lora_rank = 0.")
    if config.selfplay.longest > shape.context:
        raise AzrError(
            "selfplay.max_prompt_tokens and selfplay.max_response_tokens add up to "
            f"{config.selfplay.longest}, but the model's context is {shape.context} tokens (with LongRoPE, "
            "only its original context counts). Lower them."
        )


def _fetch_model(config: Config) -> StartingModel:
    tokenizer = Tokenizer(fetch_tokenizer(config.model), config.selfplay.chat)
    source = locate_whole(config.model)
    return StartingModel(source, read_shape(Path(source.folder)), tokenizer)
