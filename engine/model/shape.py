"""The sizes of a model, and the arithmetic that follows from them."""

from collections.abc import Sequence

from msgspec import Struct


class TensorCounts(Struct, frozen=True):
    """What a model's own tensors add up to. All but the first are for one layer."""

    parameters: int
    layer_parameters: int
    active_parameters: int  # that a token meets, which leaves out most experts
    adapter_width: int  # the inputs and outputs of all linear layers


class Activations(Struct, frozen=True):
    """The bytes that a layer keeps for its backward pass, in bf16."""

    token: int
    pair: int  # of a query and a key


class Shape(Struct, frozen=True):
    """A model's sizes. `tied` says whether its head is its embedding, and `context` is in tokens.

    `packed` says whether it takes the packed path. With no `counts`, its layers are like Llama's.
    """

    layers: int
    hidden: int
    mlp: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    context: int
    packed: bool = True
    counts: TensorCounts | None = None
    activations: Activations | None = None  # as measured, on the plain path
    family: str = "qwen2"  # its model_type
    window: int | None = None  # of any layers with sliding attention
    state_values: int = 0  # that a sample carries through any layers with linear attention

    @property
    def has_experts(self) -> bool:
        return self.active_parameters < self.layer_parameters

    @property
    def has_cost_model(self) -> bool:
        """Whether the planner's times hold for it."""
        return self.packed and not self.has_experts

    @property
    def layer_parameters(self) -> int:
        if self.counts:
            return self.counts.layer_parameters
        attention = 2 * (self.heads + self.key_heads) * self.head_size
        return self.hidden * (attention + 3 * self.mlp)

    @property
    def active_parameters(self) -> int:
        return self.counts.active_parameters if self.counts else self.layer_parameters

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        if self.counts:
            return self.counts.parameters
        return self.layers * self.layer_parameters + self.head_parameters * (1 if self.tied else 2)

    def adapter_parameters(self, rank: int) -> int:
        """The weights of adapters on every linear layer: `rank` times each layer's inputs and outputs."""
        if self.counts:
            return self.layers * rank * self.counts.adapter_width
        attention = 4 * self.hidden + 2 * (self.heads + self.key_heads) * self.head_size
        mlp = 3 * (self.hidden + self.mlp)
        return self.layers * rank * (attention + mlp)

    def trained_parameters(self, lora_rank: int) -> int:
        return self.adapter_parameters(lora_rank) if lora_rank else self.parameters

    @property
    def cached_values(self) -> int:
        """The numbers in one token's keys and values."""
        return 2 * self.layers * self.key_heads * self.head_size

    def flops(self, tokens: float, pairs: float, logits: float) -> float:
        """The FLOPs of a forward pass, in which `pairs` of a query and a key meet and `logits` are made."""
        per_layer = 2 * self.active_parameters * tokens + 4 * self.heads * self.head_size * pairs
        return self.layers * per_layer + 2 * self.head_parameters * logits

    def training_flops(self, prompt: int, responses: Sequence[int], lora_rank: int = 0) -> float:
        """The FLOPs of the forward and backward pass over responses that share a prompt."""
        shared = prompt - 1
        pairs = shared**2 / 2 + sum(length * (shared + length / 2) for length in responses)
        logits = sum(responses)
        tokens = shared + logits
        in_full = 3 * self.flops(tokens, pairs, logits)
        if not lora_rank:
            return in_full
        frozen_gradients = self.flops(tokens, 0, logits)
        return in_full - frozen_gradients + 6 * self.adapter_parameters(lora_rank) * tokens


# From these models' published configs, so that a run can be planned before anything is downloaded.
QWEN = {
    "1.5B": Shape(28, 1536, 8960, 12, 2, 128, 151936, True, 32768),
    "3B": Shape(36, 2048, 11008, 16, 2, 128, 151936, True, 32768),
    "7B": Shape(28, 3584, 18944, 28, 4, 128, 152064, False, 32768),
    "14B": Shape(48, 5120, 13824, 40, 8, 128, 152064, False, 32768),
}
