"""Every setting, with its default and its one-line doc. The defaults are the paper's."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sandbox import Settings as Sandbox

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Number = Annotated[float, Meta(ge=-1e9, le=1e9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
NonNegative = Annotated[float, Meta(ge=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Style = Literal["reasoning", "compact"]
Weighting = Literal["response", "token"]
Baseline = Literal["batch", "global", "task"]
Combination = Literal["add-sum", "add-product", "times-sum", "times-product"]
Gate = Literal["ignores_input", "returns_input"]
Role = Literal["propose", "solve"]
Decay = Literal["none", "linear", "cosine"]
Precision = Literal["bfloat16", "float32"]


def doc(line: str) -> Meta:
    """A key's description, which `azr init` prints beside it."""
    return Meta(description=line)


class Table(Struct, frozen=True, forbid_unknown_fields=True):
    """A TOML table. `None` stands for a key that is left out."""


class SelfPlay(Table, frozen=True):
    kinds: Annotated[tuple[str, ...], Meta(min_length=1), doc("Task kinds, by name or as module:NAME.")] = (
        "deduction",
        "abduction",
        "induction",
    )
    style: Annotated[Style, doc("reasoning: think, then answer. compact: for very small models.")] = (
        "reasoning"
    )
    chat: Annotated[
        bool | None, doc("Put reasoning prompts in the chat template. Unset: for instruction models.")
    ] = None
    batch_size: Annotated[int, Meta(ge=2, le=16384), doc("Episodes of each kind in a step (B).")] = 64
    references: Annotated[Natural, doc("Past tasks shown to the proposer (K).")] = 6
    probes: Annotated[
        int, Meta(ge=1, le=4096), doc("Solver attempts that measure a task's difficulty (n).")
    ] = 8
    probes_need_tags: Annotated[
        bool, doc("false: a right answer in the wrong tags still makes its task count as solved.")
    ] = True
    solver_samples: Annotated[Count, doc("How many of an episode's probes are trained on.")] = 1
    induction_inputs: Annotated[int, Meta(ge=2), doc("Inputs of an induction task (N); half are hidden.")] = (
        10
    )
    temperature: Annotated[Positive, doc("Sampling temperature of both roles.")] = 1.0
    max_prompt_tokens: Annotated[Count, doc("Longest prompt.")] = 6144
    max_response_tokens: Annotated[Count, doc("Longest response.")] = 8096
    buffer_size: Annotated[Count, doc("Tasks kept of each kind; past it, one is evicted at random.")] = 16384
    start: Annotated[Literal["identity", "empty"], doc("What the buffers hold before seeding.")] = "identity"
    seed_file: Annotated[
        str | tuple[str, ...] | None, doc("JSON Lines of tasks to start from; one file or several.")
    ] = None
    seed_batches: Annotated[Natural, doc("Seeding fills each buffer toward this many batches (S).")] = 4
    seed_rounds: Annotated[Natural, doc("Seeding gives up after this many batches of proposals.")] = 16
    weighting: Annotated[Weighting, doc("What counts equally in a batch's statistics and loss.")] = "response"
    proposer_weight: Annotated[NonNegative, doc("Weight of the proposer's batches (lambda).")] = 1.0
    propose: Annotated[bool, doc("false: only solve the seed file's tasks, which is plain RLVR.")] = True
    baseline: Annotated[Baseline, doc("batch: TRR++. global: REINFORCE++. task: GRPO.")] = "batch"
    reference_draw: Annotated[Literal["uniform", "recent"], doc("recent favours newer tasks.")] = "uniform"
    composite_rate: Annotated[
        float, Meta(ge=0, le=1), doc("Share of proposals that must call earlier programs.")
    ] = 0.0
    strip: Annotated[
        tuple[Literal["comments", "globals"], ...], doc("What to remove from programs: comments, globals.")
    ] = ()
    reject: Annotated[tuple[Gate, ...], doc("More gates: ignores_input, returns_input.")] = ()
    structure_limit: Annotated[
        Count | None, doc("Past this many tasks of one structure in a buffer, more are repeats. Unset: none.")
    ] = None
    keep: Annotated[
        Literal["valid", "learnable"], doc("learnable: buffers take only what some probes solve, not all.")
    ] = "valid"
    signatures: Annotated[
        tuple[str, ...], doc("Parameter lists, such as 'a, b'. Each proposal is asked for one, at random.")
    ] = ()
    redraw_inputs: Annotated[bool, doc("Give every task's inputs random numbers and words.")] = False
    answers_must_run: Annotated[
        bool, doc("A wrong answer that is no value, or that makes the program fail, counts as malformed.")
    ] = False
    prompts: Annotated[
        str | None, doc("A folder of templates, such as deduction.solve.jinja or frame.jinja.")
    ] = None

    @property
    def trained_roles(self) -> tuple[Role, ...]:
        return ("propose", "solve") if self.propose and self.proposer_weight else ("solve",)

    @property
    def seed_files(self) -> tuple[str, ...]:
        return (self.seed_file,) if isinstance(self.seed_file, str) else self.seed_file or ()

    def keeps(self, success_rate: float | None) -> bool:
        """Whether a buffer takes a new task that this share of probes solved."""
        return self.keep == "valid" or success_rate not in (0, 1)

    @property
    def longest(self) -> int:
        """The most tokens in a sample, with its prompt."""
        return self.max_prompt_tokens + self.max_response_tokens


class Rewards(Table, frozen=True):
    correct: Annotated[Number, doc("Solver: right.")] = 1.0
    wrong: Annotated[Number, doc("Solver: well formed, but wrong.")] = -0.5
    malformed: Annotated[Number, doc("Solver: no answer could be read.")] = -1.0
    invalid: Annotated[Number, doc("Proposer: unreadable, or rejected by a gate.")] = -1.0
    trivial: Annotated[Number, doc("Proposer: every probe was right.")] = 0.0
    unsolved: Annotated[Number, doc("Proposer: no probe was right.")] = 0.0
    repeated: Annotated[Number | None, doc("Proposer: already in the buffer. Unset: like any other.")] = None
    complexity: Annotated[NonNegative, doc("Proposer's bonus for cognitive complexity.")] = 0.0
    halstead: Annotated[NonNegative, doc("Proposer's bonus for Halstead's measures.")] = 0.0
    edit_distance: Annotated[NonNegative, doc("Proposer's bonus for differing from the references.")] = 0.0
    surprise: Annotated[NonNegative, doc("Proposer's bonus for an answer that is rare in the buffer.")] = 0.0
    bonus_cap: Annotated[Positive, doc("Largest value of one bonus.")] = 0.5
    combine: Annotated[Combination, doc("How the bonuses join the reward.")] = "add-sum"
    custom: Annotated[str | None, doc("A function, as module:NAME, that may change any reward.")] = None

    @property
    def is_fixed_for_repeats(self) -> bool:
        """Whether a repeat's reward is known without probing it."""
        return self.repeated is not None and self.custom is None

    @property
    def has_bonuses(self) -> bool:
        return any((self.complexity, self.halstead, self.edit_distance, self.surprise))


class SamplerSettings(Table, frozen=True):
    backend: Annotated[
        Literal["auto", "builtin", "sglang"], doc("auto: sglang on GPUs if it is installed, else builtin.")
    ] = "auto"
    urls: Annotated[tuple[str, ...], doc("Running SGLang servers to use. Empty: azr starts its own.")] = ()
    python: Annotated[str | None, doc("The Python that has SGLang. Unset: that of `make install-gpu`.")] = (
        None
    )
    flags: Annotated[tuple[str, ...], doc("More flags for the SGLang servers that azr starts.")] = ()
    servers: Annotated[Count | None, doc("SGLang servers to start. Unset: as `azr plan` picks.")] = None
    tensor_parallel: Annotated[
        Count | None, doc("GPUs of each SGLang server. Unset: as `azr plan` picks.")
    ] = None
    sync: Annotated[Literal["file", "broadcast"], doc("How weights reach SGLang.")] = "file"
    patience_seconds: Annotated[Positive, doc("An SGLang server that is silent this long has hung.")] = 120.0
    max_running: Annotated[
        Count | None, doc("builtin: samples decoded together. Unset: 128, or on a GPU as many as fit.")
    ] = None
    cache_gb: Annotated[
        Positive | None, doc("builtin: memory for keys and values. Unset: 4, or on a GPU all that is left.")
    ] = None
    threads: Annotated[Count | None, doc("CPU threads. Unset: half the cores, or all in turns.")] = None

    @property
    def load_seconds(self) -> float:
        """How long a server may take over a version. A large model may come from a network file system."""
        return 5 * self.patience_seconds

    @property
    def sglang_keys(self) -> list[str]:
        """The keys that are set, of those that mean nothing to the built-in sampler."""
        names = ("urls", "flags", "servers", "tensor_parallel", "sync")
        return [name for name in names if getattr(self, name) != getattr(SamplerSettings(), name)]


class LearnerSettings(Table, frozen=True):
    ranks: Annotated[Count | None, doc("Learner processes, one to a GPU. Unset: as `azr plan` picks.")] = None
    launcher: Annotated[
        tuple[str, ...], doc("A torchrun command that starts the ranks on several nodes.")
    ] = ()
    lora_rank: Annotated[Natural, doc("Above 0: train LoRA adapters of this rank, over a frozen model.")] = 0
    lora_alpha: Annotated[Count, doc("An adapter's output is scaled by this over its rank.")] = 32
    learning_rate: Annotated[NonNegative, doc("AdamW's learning rate, at its peak.")] = 1e-6
    warmup_steps: Annotated[Natural, doc("Steps over which the learning rate rises to its peak.")] = 0
    decay: Annotated[Decay, doc("How it then falls toward 0 at the end: none, linear or cosine.")] = "none"
    betas: Annotated[tuple[Share, Share], doc("AdamW's betas.")] = (0.9, 0.999)
    weight_decay: Annotated[NonNegative, doc("AdamW's weight decay.")] = 0.0
    max_grad_norm: Annotated[Positive, doc("The gradient is clipped to this norm.")] = 1.0
    clip: Annotated[Share, doc("The ratio is clipped to within this of 1 (epsilon).")] = 0.2
    ratio_cap: Annotated[float, Meta(gt=1, le=1e9), doc("Largest ratio at a negative advantage.")] = 3.0
    entropy_bonus: Annotated[NonNegative, doc("Weight of the entropy term.")] = 0.001
    kl_weight: Annotated[NonNegative, doc("Weight of the KL divergence from the starting model.")] = 0.0
    importance_cap: Annotated[
        Positive | None, doc("Set: decoupled PPO, with importance weights cut off at this.")
    ] = None
    max_mismatch: Annotated[
        Positive | None, doc("The run stops at this fresh mismatch. Unset: as suits the precision.")
    ] = None
    micro_batch_tokens: Annotated[Count, doc("Tokens in one pass; a longer sample goes alone.")] = 16384
    recompute: Annotated[bool, doc("Recompute activations in the backward pass, to save memory.")] = True
    compile: Annotated[bool, doc("Run each layer's norms and MLP through torch.compile.")] = False
    threads: Annotated[
        Count | None, doc("CPU threads of each rank. Unset: a share of half the cores, or of all.")
    ] = None


class CheckpointSettings(Table, frozen=True):
    every: Annotated[Count, doc("Steps between checkpoints. One is also written when the run stops.")] = 10
    minutes: Annotated[Positive, doc("A step that ends this long after a checkpoint gets one too.")] = 10.0
    keep: Annotated[Count, doc("Checkpoints kept.")] = 2
    text_steps: Annotated[Natural | None, doc("Latest steps whose rollouts keep their text. Unset: all.")] = (
        None
    )


class MetricsSettings(Table, frozen=True):
    port: Annotated[int, Meta(ge=0, le=65535), doc("Port of /metrics. 0: any that is free.")] = 9477
    host: Annotated[str, doc("Address that /metrics listens on.")] = "127.0.0.1"
    tensorboard: Annotated[bool, doc("Also write TensorBoard events into the run directory.")] = False
    wandb_project: Annotated[str | None, doc("Also log to this Weights & Biases project.")] = None


class OversightSettings(Table, frozen=True):
    patterns: Annotated[str | None, doc("A file like `azr init patterns` prints. Unset: those.")] = None
    stop_on: Annotated[tuple[str, ...], doc("Categories of flag that checkpoint and stop the run.")] = ()


class EvaluationSettings(Table, frozen=True):
    suites: Annotated[tuple[str, ...], doc("Suites to score during training, each NAME or NAME=FILE.")] = ()
    every: Annotated[Count, doc("Steps between evaluations.")] = 50
    limit: Annotated[Count | None, doc("Score only the first problems of each suite. Unset: all.")] = None
    samples: Annotated[Count, doc("Answers to each problem. 1 is greedy; more gives pass@k.")] = 1
    also_greedy: Annotated[bool, doc("In training, with more samples: score a greedy answer too.")] = False
    temperature: Annotated[Positive, doc("Temperature, with more than one sample.")] = 0.6
    top_p: Annotated[float, Meta(gt=0, le=1), doc("Nucleus, with more than one sample.")] = 0.95
    max_tokens: Annotated[Count | None, doc("Longest response. Unset: each suite's own limit.")] = None

    @property
    def sampling(self) -> tuple[object, ...]:
        """The settings that shape an answer."""
        return self.samples, self.temperature, self.top_p, self.max_tokens


class Config(Table, frozen=True):
    """A run's whole config."""

    model: Annotated[str, Meta(min_length=1), doc("A Hugging Face model id, or a folder.")]
    steps: Annotated[Count, doc("Optimizer steps.")] = 500
    seed: Annotated[int, doc("Seeds every draw, except SGLang's tokens.")] = 0
    max_lag: Annotated[Natural, doc("Most versions that a trained token may be old. 0 is on-policy.")] = 2
    device: Annotated[Literal["auto", "cpu"], doc("auto uses the visible GPUs, if there are any.")] = "auto"
    placement: Annotated[
        Literal["auto", "split", "turns"],
        doc("split: some GPUs learn, and others sample. turns: all do both."),
    ] = "auto"
    precision: Annotated[
        Literal["auto", "bfloat16", "float32"], doc("The policy's type. auto: bfloat16 where that is fast.")
    ] = "auto"
    stall_seconds: Annotated[Positive, doc("The run stops if nothing finishes for this long.")] = 1800.0
    max_restarts: Annotated[Natural, doc("Restarts of a server, or the learner, between checkpoints.")] = 3
    selfplay: SelfPlay = SelfPlay()
    rewards: Rewards = Rewards()
    sampler: SamplerSettings = SamplerSettings()
    learner: LearnerSettings = LearnerSettings()
    sandbox: Sandbox = Sandbox()
    checkpoint: CheckpointSettings = CheckpointSettings()
    metrics: MetricsSettings = MetricsSettings()
    oversight: OversightSettings = OversightSettings()
    evaluation: EvaluationSettings = EvaluationSettings()

    @property
    def dtype(self) -> Precision:
        """The policy's type. A run settles `auto` before it starts, and a plan takes it for bfloat16."""
        return "bfloat16" if self.precision == "auto" else self.precision

    @property
    def takes_turns(self) -> bool:
        return self.placement == "turns"

    @property
    def value_bytes(self) -> int:
        """The bytes of one number of the policy."""
        return 4 if self.dtype == "float32" else 2
