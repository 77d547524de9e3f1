"""What passes between the engine, the samplers and the learner. Text never does: only token ids."""

from msgspec import Struct

from engine.config import Config


class Request(Struct, tag=True, kw_only=True):
    """Asks for `n` independent samples of one prompt."""

    prompt: list[int]
    n: int = 1
    max_tokens: int
    temperature: float = 1.0
    stop: tuple[str, ...] = ()
    step: int = 0  # older steps are served first
    seed: int = 0


class Completion(Struct):
    """One sample, with the token that ended it. `logprobs` are at the sampling temperature."""

    tokens: list[int]
    logprobs: list[float]
    versions: list[int]
    truncated: bool


class Weights(Struct, tag=True):
    """A policy version, as `model.safetensors` in `folder`.

    A tensor whose fingerprint differs between two versions has changed.
    """

    version: int
    folder: str
    fingerprints: dict[str, int]


class Sample(Struct):
    """A response to train on. `weight` is its share of the step's loss."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    advantage: float
    weight: float


class Batch(Struct):
    """One task-role batch. The optimizer steps after the `last` of a step."""

    name: str
    samples: list[Sample]
    last: bool = False


class Fit(Struct):
    """The learner's view of a batch. All but `loss` are means over response tokens."""

    loss: float
    entropy: float
    clipped: float
    mismatch: float  # |learner's logprob - sampler's|


class Update(Struct):
    """The learner's report on a step."""

    fits: dict[str, Fit] = {}
    grad_norm: float | None = None  # None: it was not finite, so the update was skipped
    tokens: int = 0
    busy_seconds: float = 0.0


class LearnerSetup(Struct):
    """A learner rank's first message. `model` and `scratch` are paths."""

    config: Config
    rank: int
    model: str
    scratch: str


class SamplerSetup(Struct):
    """The built-in sampler's first message. `model` is a path."""

    config: Config
    model: str
