"""Models of real sizes that need no download."""

import gc
from typing import Any

import torch
import transformers

from engine.model.shape import Shape


def random_model(shape: Shape, attention: str, dtype: torch.dtype = torch.float32) -> Any:
    """A Qwen2 model on the GPU."""
    gc.collect()  # An earlier one might not fit beside it.
    config = transformers.AutoConfig.for_model(
        "qwen2",
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, dtype=dtype
        )
    return model.eval()
