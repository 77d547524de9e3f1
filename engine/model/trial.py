"""Finds out whether the packed path is right for a model, by trying both paths on a miniature of it."""

from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor

from engine.model.attention import Causal
from engine.model.forward import hidden_states
from engine.model.structure import PACKED_ATTENTION, Model, context_tokens, head_size, shape_of

_TOKENS = 24  # in each of two sequences
_VOCABULARY = 64
_SPAN = 8  # of any window or chunk, so that a sequence is longer
_TOLERANCE = 1e-3  # in a logit; fp32 leaves a hundredth of it
_MOST_PARAMETERS = 100e6


@torch.no_grad()
def packs_exactly(config: Any) -> bool:
    """Whether a text model of this config has the same logits by both paths, whatever else is in the row."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its advice on speed would be about the miniature.
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return _paths_agree(_miniature(config))
    except Exception:  # Its code may fail in any way on sizes, or an attention, that it does not expect.
        return False
    finally:
        transformers.logging.set_verbosity(verbosity)


def _miniature(original: Any) -> Model:
    """A random model with all the layers and features of the original, and next to no width."""
    config = deepcopy(original)
    config.hidden_size = 2 * head_size(original)
    config.num_attention_heads = 2
    config.vocab_size = _VOCABULARY
    for name, value in original.to_dict().items():
        if name.endswith("_token_id"):
            setattr(config, name, None)
        elif type(value) is not int:
            continue
        elif name == "num_key_value_heads":
            config.num_key_value_heads = 2
        elif name.endswith("intermediate_size"):
            setattr(config, name, 16)
        elif name.endswith(("window", "window_size", "chunk_size")):
            setattr(config, name, min(value, _SPAN))
        elif name in ("num_experts", "num_local_experts"):
            setattr(config, name, min(value, config.num_experts_per_tok + 1))

    def build() -> Model:
        model: Model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager"
        )
        model.eval()
        return model

    with torch.device("meta"):
        if build().num_parameters() > _MOST_PARAMETERS:
            raise MemoryError
    model = build()
    for weight in model.parameters():  # Biases start at 0, and logits too small for a cap to show.
        weight.add_(torch.randn_like(weight), alpha=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1)
    return model


def _paths_agree(model: Model) -> bool:
    """Compares two sequences, one at each end of the context."""
    tokens_2T = torch.randint(_VOCABULARY, (2, _TOKENS))
    starts_21 = torch.tensor([[0], [context_tokens(model.config) - _TOKENS]])
    positions_2T = starts_21 + torch.arange(_TOKENS)
    alone = [
        model(input_ids=tokens_T[None], position_ids=positions_T[None]).logits[0]
        for tokens_T, positions_T in zip(tokens_2T, positions_2T, strict=True)
    ]

    causal = Causal([_TOKENS, _TOKENS], torch.device("cpu"))
    calls = []

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        calls.append((layer, key.shape[1:], value.shape[1:]))
        return causal(layer, query, key, value, scale, window)

    model.set_attn_implementation(PACKED_ATTENTION)
    hidden_TE = hidden_states(model, tokens_2T.flatten(), positions_2T.flatten(), attend)
    together = hidden_TE @ model.get_output_embeddings().weight.T

    shape = shape_of(model)
    cached = (shape.key_heads, shape.head_size)
    fits_the_cache = calls == [(layer, cached, cached) for layer in range(shape.layers)]
    return fits_the_cache and bool((together - torch.cat(alone)).abs().max() < _TOLERANCE)
