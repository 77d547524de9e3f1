"""What passes between the engine, the samplers and the learner. Text never does: only token ids."""

import math
from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from engine.config import Config, Precision


class Request(Struct, tag=True, kw_only=True):
    """Asks for `n` independent samples of one prompt."""

    prompt: Sequence[int]
    n: int = 1
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    step: int = 0  # older steps are served first
    seed: int = 0


class Completion(Struct):
    """One sample, with the token that ended it. `logprobs` are at the sampling temperature."""

    tokens: Sequence[int]
    logprobs: list[float]
    versions: list[int]  # of the policy, at each token
    truncated: bool  # whether the limit on tokens ended it


class CheckText(Struct):
    """A short fixed text, with the learner's logprob of each token but the first, at a temperature of 1."""

    tokens: list[int]
    logprobs: list[float]

    def mismatch(self, logprobs: Sequence[float]) -> float:
        """The mean distance of a sampler's logprobs from the learner's."""
        return fmean(abs(ours - theirs) for ours, theirs in zip(self.logprobs, logprobs, strict=True))


class Weights(Struct, tag=True):
    """A policy version in `folder`: a whole model or, if `adapter` is set, LoRA adapters for the base.

    A tensor whose fingerprint differs between two versions has changed.
    """

    version: int
    folder: str
    fingerprints: dict[str, int]
    adapter: bool = False
    check: CheckText | None = None


class Cancel(Struct, tag=True):
    """Tells the built-in sampler that the request with this message's ticket is no longer wanted."""


class Pause(Struct, tag=True):
    """Tells the built-in sampler to stand still, with its requests and their cache, until `Resume`."""


class Resume(Struct, tag=True):
    """Ends a `Pause`."""


class Sample(Struct):
    """A response to train on. `weight` is its share of the step's loss."""

    prompt: Sequence[int]
    tokens: Sequence[int]
    logprobs: list[float]
    advantage: float
    weight: float


class Batch(Struct, tag=True):
    """One task-role batch. The optimizer steps after the `last` of a step."""

    name: str
    samples: list[Sample]
    last: bool = False


class BatchStats(Struct):
    """The learner's view of a batch. All but `loss` are means over response tokens."""

    loss: float
    entropy: float
    clipped: float
    mismatch: float  # |learner's logprob - sampler's|
    kl: float  # from the starting model; 0 without the KL penalty


class Update(Struct):
    """The learner's report on a step."""

    stats: dict[str, BatchStats] = {}
    grad_norm: float | None = None  # None: it was not finite, so the update was skipped
    learning_rate: float = 0.0
    tokens: int = 0
    flops: float = 0.0  # not counting recomputation
    busy_seconds: float = 0.0


class Stop(Struct, tag=True):
    """Tells the learner to drop the step that it is on, and to checkpoint."""


class Trained(Struct, tag=True):
    """The learner has finished a batch and, after a step's last, all else that needs its devices."""


class Published(Struct, tag=True):
    """A version, with the step that led to it."""

    weights: Weights
    update: Update


class Saved(Struct, tag=True):
    """Every rank has written its part of a checkpoint into `folder`, unless there is an `error`."""

    version: int
    folder: str
    error: str | None


class Stopped(Struct, tag=True):
    """The learner's last message."""


Order = Batch | Stop
Report = Trained | Published | Saved | Stopped


class ModelSource(Struct):
    """Where a run's starting weights are.

    `name` and `revision` are what an adapter records of its base. `adapter` is a folder of adapters to go on
    training, where there is one.
    """

    folder: str
    name: str
    revision: str | None = None
    adapter: str | None = None


class RankBudget(Struct, frozen=True):
    """A learner rank's part of the memory plan. The defaults suit a CPU, where there is no plan."""

    limit: float = math.inf  # the bytes of tensors that it may hold on its GPU
    chunk_logits: int = 1 << 23  # how many logits are made together
    whole_weights: bool = True  # whether they stay gathered through a step, and not only for a layer's pass
    whole_gradients: bool = True  # whether they stay local too, so that ranks reduce once a step


class SamplerBudget(Struct, frozen=True):
    """A sampler's part of the memory plan."""

    limit: float  # the bytes of tensors that it may hold on each of its GPUs
    cache_tokens: int
    max_running: int  # samples that are decoded together
    prefill_tokens: int  # of prompts, in one pass


class LearnerSetup(Struct):
    """The learner's first message. It starts at `version`, from the folder `resume` if that is above 0."""

    config: Config
    model: ModelSource
    snapshots: str  # the folder for published versions
    checkpoints: str
    check_tokens: list[int]  # of the text that is scored with each version
    version: int = 0
    scratch: str | None = None  # a folder on disk, for published versions once `snapshots` is full
    resume: str | None = None
    budget: RankBudget = RankBudget()


class SamplerSetup(Struct):
    """The built-in sampler's first message. `model` is a path."""

    config: Config
    model: str
    budget: SamplerBudget


class SenderSetup(Struct):
    """A weight sender's first message: the group that it opens at `host`, with one server's ranks."""

    host: str
    group: str
    size: int
    dtype: Precision


# The shape of each tensor in one broadcast.
Bucket = dict[str, list[int]]
