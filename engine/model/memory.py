"""How many bytes a learner rank and a run directory need."""

from engine.config import Config
from engine.messages import RankBudget
from engine.model.shape import Shape

# Attention gathers a shared prompt's keys for each sample. On a GPU it holds at most this many to a token.
KEYS_PER_TOKEN = 4
_FP32 = 4
_LOGIT_BYTES = 3 * _FP32  # a logprob, a probability and their product
_SMALL_BYTES = 100e6  # cuBLAS's workspaces, a pack's indices, and the weights of norms and biases


def computes_with_masters(config: Config, ranks: int, budget: RankBudget) -> bool:
    """Whether passes use the master weights themselves. A lone rank in fp32 has nothing to gather or cast."""
    return ranks == 1 and config.dtype == "float32" and budget.whole_weights


def rank_bytes(shape: Shape, config: Config, ranks: int, budget: RankBudget) -> dict[str, float]:
    """The peak of a rank's tensors, by part, in a pass that holds the longest sample."""
    rank = _RankMemory(shape, config, ranks, budget)
    activations = rank.activations()
    # Only one of these is under way at a time, and the last meets no activations.
    transient = max(rank.loss(), rank.layer_backward(), rank.between_passes() - activations)
    return {
        "shards": rank.shards(),
        "gathered": rank.gathered(),
        "activations": activations,
        "transient": transient + _SMALL_BYTES,
    }


class _RankMemory:
    """The terms of a rank's peak, in bytes. tests/learning/test_memory.py holds them to the real trainer."""

    def __init__(self, shape: Shape, config: Config, ranks: int, budget: RankBudget) -> None:
        self._shape = shape
        self._settings = config.learner
        self._ranks = ranks
        self._budget = budget
        self._value = config.value_bytes
        self._tokens = config.selfplay.longest
        if shape.packed:
            self._tokens = max(self._tokens, config.learner.micro_batch_tokens)
        self._response_tokens = config.selfplay.max_response_tokens
        self._trained = shape.trained_parameters(config.learner.lora_rank)
        self._ends = shape.parameters - shape.layers * shape.layer_parameters  # the embedding and the head
        self._uses_masters = computes_with_masters(config, ranks, budget)
        self._in_full = not config.learner.lora_rank
        # Whether the frozen base stays whole on each rank, where it is never gathered.
        self._whole_base = not self._in_full and (budget.whole_weights or ranks == 1)

    def shards(self) -> float:
        """What stays between steps, and the gradients' shards."""
        trained = 4 * _FP32 * self._trained  # a master, a gradient and two moments
        model = self._value * self._shape.parameters
        if self._whole_base:
            return trained / self._ranks + model
        if self._in_full and not self._settings.kl_weight:
            return trained / self._ranks
        return (trained + model) / self._ranks  # with the frozen base, or the KL penalty's starting model

    def gathered(self) -> float:
        """The whole weights that passes compute with and, with room, the rest of the whole gradients."""
        if self._uses_masters:
            return 0
        if self._budget.whole_weights:
            gradients = _FP32 * self._trained * (1 - 1 / self._ranks) if self._budget.whole_gradients else 0
            return self._value * self._trained + gradients
        if self._whole_base:
            return self._value * self._trained / self._shape.layers
        layers = 1 if self._ranks == 1 else 2  # The next one arrives meanwhile.
        return self._value * (self._ends + layers * self._shape.layer_parameters)

    def activations(self) -> float:
        """What the forward pass keeps for the backward pass."""
        if self._settings.recompute:
            return self._shape.layers * self._rows(self._shape.hidden)
        return self._shape.layers * self._layer_activations()

    def loss(self) -> float:
        """A chunk of logits, the hidden states that they come from, and the head's gradient."""
        logits = self._budget.chunk_logits
        # What the last norm keeps, and the response rows with their gradient.
        hidden = self._norm_activations() + 2 * self._rows(self._shape.hidden)
        if not self._shape.packed:
            # A sample's logits are made whole: before and after any cap, and their gradient likewise.
            hidden += 4 * self._value * self._response_tokens * self._shape.vocabulary
        if not self._in_full:
            return hidden + _LOGIT_BYTES * logits
        head = self._shape.head_parameters
        # The logits' gradient, before and after narrowing, and what it adds to the head's.
        adding = (_FP32 + self._value) * logits + self._value * head
        return hidden + _FP32 * head + max(_LOGIT_BYTES * logits, adding)

    def layer_backward(self) -> float:
        """One layer's backward pass, which peaks in its MLP or else in its scores."""
        shape = self._shape
        recomputed = self._layer_activations() if self._settings.recompute else 0
        gradients = self._rows(2 * shape.mlp + 2 * shape.hidden) + self._scores()
        if not self._in_full:
            return recomputed + gradients
        head = self._value * shape.head_parameters  # Its gradient waits for the embedding's.
        weights = self._value * shape.hidden * shape.mlp  # the gradient of the MLP's last matrix
        reducing = _FP32 * shape.layer_parameters  # the gradients of the layer before
        if self._budget.whole_gradients:
            reducing //= self._ranks  # They replace gradients that were whole, so only their shard is new.
        return recomputed + gradients + head + weights + reducing

    def between_passes(self) -> float:
        """Gathering the embedding and the head, or reducing their gradients."""
        if self._whole_base:
            return 0
        gathering = self._value * self._ends * (1 + 1 / self._ranks)
        if not self._in_full:
            return gathering
        if self._settings.kl_weight:
            # The starting model's weights come on top of the policy's.
            gathering += self._value * (self._ends + self._shape.layer_parameters)
        reducing = _FP32 * self._ends * (1 + 1 / self._ranks)
        return max(gathering, reducing)

    def _layer_activations(self) -> float:
        """What one layer's backward pass needs from its forward pass."""
        shape = self._shape
        # In fp32, attention repeats each key head for its query heads, and keeps its output twice.
        repeats = self._value == _FP32
        key_heads = shape.heads if repeats else shape.key_heads
        keys = KEYS_PER_TOKEN * 2 * key_heads * shape.head_size  # and values
        queries = (3 if repeats else 2) * shape.heads * shape.head_size  # and outputs
        norms = 2 * (self._norm_activations() + self._rows(shape.hidden))
        by_formula = norms + self._rows(queries + keys + 4 * shape.mlp)
        if shape.packed:
            return by_formula
        measured = self._rows(shape.activations.token // 2) if shape.activations else 2 * by_formula
        mask = (1 + self._value) * self._tokens**2
        return max(by_formula, measured) + mask + self._scores()

    def _scores(self) -> float:
        """What a layer keeps of its attention's scores, if the model has no fused kernel for them."""
        activations = self._shape.activations
        return self._value * activations.pair / 2 * self._tokens**2 if activations else 0

    def _norm_activations(self) -> float:
        """A norm's input in fp32 and, if its weight is trained, what that multiplies."""
        widened = _FP32 * self._tokens * self._shape.hidden
        return widened + self._rows(self._shape.hidden) if self._in_full else widened

    def _rows(self, width: int) -> int:
        """`width` values for each token of a pass."""
        return self._value * self._tokens * width


def model_bytes(shape: Shape, config: Config) -> int:
    """The whole model, in the policy's type."""
    return config.value_bytes * shape.parameters


def checkpoint_bytes(shape: Shape, config: Config) -> int:
    """Each trained weight's master and two moments."""
    return 3 * _FP32 * shape.trained_parameters(config.learner.lora_rank)


def snapshot_bytes(shape: Shape, config: Config) -> int:
    """One published version."""
    return config.value_bytes * shape.trained_parameters(config.learner.lora_rank)
