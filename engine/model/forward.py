"""The two ways to run a model.

The packed path runs the model's own code on one flat row of tokens, and changes only which keys a query
sees. The plain path is the model's whole forward pass. Shapes are in the names: T tokens, H query heads,
K key heads, D the head size, E the hidden size, V the vocabulary.
"""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

from engine.model.structure import PACKED_ATTENTION, Model

# (layer, query_THD, key_TKD, value_TKD, scale, window) -> output_THD
# With a window, a query sees only so many keys, its own among them.
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None, int | None], Tensor]


def hidden_states(model: Model, tokens_T: Tensor, positions_T: Tensor, attend: Attend) -> Tensor:
    """Runs the model by the packed path, all but its head."""
    decoder = model.get_decoder()
    output = decoder(tokens_T[None], position_ids=positions_T[None], use_cache=False, attend=attend)
    hidden_TE: Tensor = output.last_hidden_state[0]
    return hidden_TE


def plain_logits(model: Model, tokens_T: Tensor, last: int) -> Tensor:
    """Runs the model on one sequence by the plain path, and returns the logits after its `last` tokens."""
    logits_RV: Tensor = model(input_ids=tokens_T[None], use_cache=False, logits_to_keep=last).logits[0]
    return logits_RV if len(logits_RV) == last else logits_RV[-last:]  # Some models keep them all.


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """Passes transformers' call of attention on to `attend`, without the batch dimension."""
    query_THD, key_TKD, value_TKD = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = options.get("scaling")
    window = options.get("sliding_window")
    return attend(layer.layer_idx, query_THD, key_TKD, value_TKD, scale, window)[None], None


transformers.AttentionInterface.register(PACKED_ATTENTION, _attention)
