"""What a run keeps, as typed records. docs/runs.md describes each field."""

from msgspec import Struct

from engine.config import Precision, Role
from engine.evaluation.result import SuiteScore

ByBatch = dict[str, float]  # keyed like "deduction/solve"
ByKind = dict[str, float | None]  # None where a kind had nothing to measure


class StepSummary(Struct, kw_only=True):
    """A finished step in figures. Steps that were stored in format 1 lack those that have a default."""

    step: int
    seconds: float
    max_lag: int
    precision: Precision = "bfloat16"

    valid_rate: float | None
    new_task_rate: float | None
    learnable_share: float | None = None
    distinct_share: float | None = None
    ignores_input_share: float | None = None
    valid: ByKind
    solve_rate: dict[str, float]
    rejections: dict[str, dict[str, int]]  # by kind and reason
    learnability: dict[str, dict[str, int]]  # by kind and band
    new_tasks: dict[str, int]
    buffer_size: dict[str, int]
    complexity: ByKind
    edit_distance: ByKind
    comments: ByKind
    answer_diversity: ByKind

    reward: ByBatch
    reward_figures: dict[str, dict[str, float]] = {}  # by batch, and by the name that a custom reward gave
    prompt_tokens: ByBatch
    response_tokens: ByBatch
    truncated: ByBatch
    malformed: ByBatch = {}
    flags: dict[str, int]  # by category

    loss: ByBatch
    entropy: ByBatch
    clipped: ByBatch
    mismatch: ByBatch
    kl: ByBatch
    fresh_mismatch: float | None = None
    grad_norm: float | None
    learning_rate: float | None = None

    sampled_tokens: int
    trained_tokens: int
    trained_flops: float
    learner_seconds: float
    sync_seconds: float
    mfu: float | None
    useful_share: float | None = None
    busy_seconds: dict[str, float]  # by part
    bottleneck: str
    samplers: int


class TaskRecord(Struct):
    """A valid proposal, or a seed. `task` is its key, by which rollouts name it."""

    step: int
    kind: str
    episode: int
    task: str
    program: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    message: str
    new: bool
    success_rate: float | None


class RolloutRecord(Struct):
    """A proposal or a probe. One that was not scored has no `reward`, and an old one may have no text."""

    step: int
    kind: str
    episode: int
    role: Role
    probe: int
    task: str | None
    tokens: int
    version: int  # the oldest that sampled any of it
    verdict: str
    reward: float | None
    text: str | None
    prompt: str | None


class FlagRecord(Struct):
    """A response that matched a category. It keeps the whole text, whatever becomes of the rollout's."""

    step: int
    kind: str
    episode: int
    role: Role
    probe: int
    category: str
    matched: str
    text: str


class EvaluationRecord(Struct):
    """A suite's score during training, on the policy after `version` steps."""

    version: int
    score: SuiteScore


class Origin(Struct):
    """The run that another was started from: its path, and the steps that it had taken."""

    run: str
    steps: int

    def __str__(self) -> str:
        return f"{self.run} after {self.steps} steps"
