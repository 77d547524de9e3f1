"""The sizes of a dense transformer, and the arithmetic that follows from them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from engine.errors import AzrError


class Shape(Struct, frozen=True):
    """A model's sizes. `tied` says whether its head is its embedding, and `context` is in tokens."""

    layers: int
    hidden: int
    mlp: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    context: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """The shape in the contents of a model's config.json."""
        hidden = config["hidden_size"]
        heads = config["num_attention_heads"]
        return cls(
            layers=config["num_hidden_layers"],
            hidden=hidden,
            mlp=config["intermediate_size"],
            heads=heads,
            key_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or hidden // heads,
            vocabulary=config["vocab_size"],
            tied=config.get("tie_word_embeddings", False),
            context=config["max_position_embeddings"],
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.of(json.loads((folder / "config.json").read_bytes()))
        except KeyError as key:
            raise AzrError(
                f"{folder}/config.json has no {key}. azr needs a model like Llama or Qwen."
            ) from None

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.heads + self.key_heads) * self.head_size
        return self.hidden * (attention + 3 * self.mlp)

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + self.head_parameters * (1 if self.tied else 2)

    def adapter_parameters(self, rank: int) -> int:
        """The weights of adapters on every linear layer: `rank` times each layer's inputs and outputs."""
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
        per_layer = 2 * self.layer_parameters * tokens + 4 * self.heads * self.head_size * pairs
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
