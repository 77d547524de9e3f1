"""All that can be read and checked before a process starts, so that a mistake leaves no run directory."""

import math
from dataclasses import dataclass
from pathlib import Path

from engine.config import Config
from engine.errors import AzrError
from engine.evaluation.suites import LoadedSuite, load_suite
from engine.messages import LearnerSetup, ModelSource
from engine.model import memory
from engine.model.folder import locate_whole
from engine.model.shape import Shape
from engine.model.tokenizer import Tokenizer
from engine.node.gpus import Gpu, usable_gpus
from engine.node.placement import SAMPLER_SHARE, Placement, place
from engine.node.precision import settle_precision
from engine.node.snapshots import fit_in_memory, snapshots_bytes
from engine.planning.split import settle_split
from engine.sampling.agreement import check_tokens
from engine.selfplay.batches import Scorer
from engine.selfplay.kinds import KINDS
from engine.selfplay.oversight import Screen
from engine.selfplay.plugins import load_kinds
from engine.selfplay.task import Kind
from engine.selfplay.task_file import Entry, read_seeds
from sandbox import usable_cores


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
class Node:
    """The run's share of this machine."""

    gpus: list[Gpu]
    placement: Placement
    rank_memory: float  # the bytes of its GPU that a learner rank may use
    peak_flops: float | None  # of all the learner's GPUs, if their datasheet is known
    snapshots_in_memory: bool
    disk_bytes: int  # the most that the run's weights take up


@dataclass(frozen=True)
class RunSetup:
    """A run, ready to start. `config` has its precision and its split of the GPUs settled."""

    config: Config
    rules: Rules
    model: StartingModel
    node: Node

    def for_learner(
        self, snapshots: Path, checkpoints: Path, version: int = 0, resume: Path | None = None
    ) -> LearnerSetup:
        return LearnerSetup(
            config=self.config,
            model=self.model.source,
            snapshots=str(snapshots),
            checkpoints=str(checkpoints),
            check_tokens=check_tokens(self.model.tokenizer, self.config),
            version=version,
            resume=str(resume) if resume else None,
            memory=self.node.rank_memory,
        )


def set_up(config: Config) -> RunSetup:
    """Reads the user's files, fetches the model and fits the run to the hardware, or raises."""
    rules = _read_rules(config)
    model = _fetch_model(config)
    gpus = usable_gpus(config)
    config = settle_split(settle_precision(config, gpus), model.shape, gpus)
    return RunSetup(config, rules, model, _share_node(config, model.shape, gpus))


def _read_rules(config: Config) -> Rules:
    kinds = load_kinds(config.selfplay)
    named = config.selfplay.seed_file or ()
    seed_files = [named] if isinstance(named, str) else named
    return Rules(
        kinds=kinds,
        scorer=Scorer(config),
        seeds=[entry for file in seed_files for entry in read_seeds(Path(file), KINDS | kinds)],
        screen=Screen(config.oversight),
        suites=[load_suite(entry, config.evaluation.limit) for entry in config.evaluation.suites],
    )


def _fetch_model(config: Config) -> StartingModel:
    source = locate_whole(config.model)
    folder = Path(source.folder)
    shape = Shape.read(folder)
    if config.selfplay.longest > shape.context:
        raise AzrError(
            "selfplay.max_prompt_tokens and selfplay.max_response_tokens add up to "
            f"{config.selfplay.longest}, but the model's context is {shape.context} tokens. Lower them."
        )
    return StartingModel(source, shape, Tokenizer(folder, config.selfplay.chat))


def _share_node(config: Config, shape: Shape, gpus: list[Gpu]) -> Node:
    ranks = config.learner.ranks or 1
    placement = place(config, ranks, [gpu.id for gpu in gpus], usable_cores())
    rank_memory: float = min((gpu.memory for gpu in gpus), default=math.inf)
    if any(devices.shared for devices in placement.samplers):
        rank_memory *= 1 - SAMPLER_SHARE
    _check_memory(config, shape, ranks, rank_memory)
    card = gpus[-1].card if gpus else None
    in_memory = fit_in_memory(config, shape)
    return Node(
        gpus=gpus,
        placement=placement,
        rank_memory=rank_memory,
        peak_flops=card.flops * ranks if card else None,
        snapshots_in_memory=in_memory,
        disk_bytes=_disk_bytes(config, shape, in_memory),
    )


def _check_memory(config: Config, shape: Shape, ranks: int, capacity: float) -> None:
    longest = config.selfplay.longest
    if not memory.fits(shape, config, ranks, longest, capacity):
        needed = sum(memory.rank_bytes(shape, config, ranks, longest).values()) / memory.USABLE
        raise AzrError(
            f"On {ranks} ranks the learner needs {needed / 1e9:.0f} GB of each GPU, and may use "
            f"{capacity / 1e9:.0f}. Raise learner.ranks, set learner.lora_rank, lower "
            "learner.micro_batch_tokens or train a smaller model."
        )


def _disk_bytes(config: Config, shape: Shape, snapshots_in_memory: bool) -> int:
    """The checkpoints kept and one being written, each side of a swap of `model/`, and any snapshots."""
    written = math.ceil(config.steps / config.checkpoint.every)
    checkpoints = 1 + min(config.checkpoint.keep, written)
    total = checkpoints * memory.checkpoint_bytes(shape, config) + 2 * memory.snapshot_bytes(shape, config)
    if not snapshots_in_memory:
        total += snapshots_bytes(config, shape)
    return total
