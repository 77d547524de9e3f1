"""All that can be read and checked before a process starts, so that a mistake leaves no run directory."""

import math
from pathlib import Path

from engine.config import Config
from engine.errors import AzrError
from engine.evaluation.suites import load_suite
from engine.model import memory
from engine.model.folder import check_context, fetch
from engine.model.shape import Shape
from engine.model.tokenizer import Tokenizer
from engine.node.gpus import visible_gpus
from engine.node.placement import SAMPLER_SHARE, place
from engine.node.precision import settle_precision
from engine.node.snapshots import fit_in_memory, snapshots_bytes
from engine.planning.split import settle_split
from engine.sampling.agreement import check_tokens
from engine.selfplay.batches import Scorer
from engine.selfplay.kinds import KINDS
from engine.selfplay.oversight import Screen
from engine.selfplay.plugins import load_kinds
from engine.selfplay.task_file import read_tasks
from sandbox import usable_cores


class Preflight:
    """`config` is the given one, with its precision and its split of the GPUs settled."""

    def __init__(self, config: Config) -> None:
        self.asked = config
        self.kinds = load_kinds(config.selfplay)
        Scorer(config)  # refuses a custom reward that does not load
        named = config.selfplay.seed_file or ()
        files = [named] if isinstance(named, str) else named
        self.seeds = [entry for file in files for entry in read_tasks(Path(file), KINDS | self.kinds)]
        self.screen = Screen(config.oversight)
        self.suites = [load_suite(entry, config.evaluation.limit) for entry in config.evaluation.suites]

        self.model = fetch(config.model)
        self.shape = Shape.read(self.model)
        check_context(self.shape, config.selfplay.longest)
        self.tokenizer = Tokenizer(self.model, config.selfplay.chat)
        self.check_tokens = check_tokens(self.tokenizer, config)

        self.gpus = [] if config.device == "cpu" else visible_gpus()
        self.config = settle_split(settle_precision(config, self.gpus), self.shape, self.gpus)
        self.ranks = self.config.learner.ranks or 1
        self.placement = place(self.config, self.ranks, [gpu.id for gpu in self.gpus], usable_cores())
        share = 1 - SAMPLER_SHARE * any(devices.shared for devices in self.placement.samplers)
        self.rank_memory = share * min((gpu.memory for gpu in self.gpus), default=math.inf)
        self._check_memory(self.rank_memory)
        self.in_memory = fit_in_memory(self.config, self.shape)

    @property
    def disk_bytes(self) -> int:
        """The checkpoints kept and one being written, each side of a swap of `model/`, and any snapshots."""
        settings = self.config.checkpoint
        count = min(settings.keep + 1, -(-self.config.steps // settings.every) + 1)
        snapshots = 0 if self.in_memory else snapshots_bytes(self.config, self.shape)
        checkpoints = count * memory.checkpoint_bytes(self.shape, self.config)
        return checkpoints + 2 * memory.snapshot_bytes(self.shape, self.config) + snapshots

    @property
    def peak_flops(self) -> float | None:
        card = self.gpus[-1].card if self.gpus else None
        return card.flops * self.ranks if card else None

    def _check_memory(self, capacity: float) -> None:
        longest = self.config.selfplay.longest
        if not memory.fits(self.shape, self.config, self.ranks, longest, capacity):
            needed = sum(memory.rank_bytes(self.shape, self.config, self.ranks, longest).values())
            raise AzrError(
                f"On {self.ranks} ranks the learner needs {needed / memory.USABLE / 1e9:.0f} GB of each "
                f"GPU, and may use {capacity / 1e9:.0f}. Raise learner.ranks, set learner.lora_rank, lower "
                "learner.micro_batch_tokens or train a smaller model."
            )
