"""What a transformers model consists of, and its `Shape`. Its tensors need hold no data."""

import math
from typing import Any

import transformers
from torch import nn

from engine.model.shape import Shape, TensorCounts

Model = transformers.PreTrainedModel
PACKED_ATTENTION = "azr"  # the name under which transformers knows it
_ENDLESS = 1 << 20  # the context of a model that names none


def text_config(model: Model) -> Any:
    return model.config.get_text_config()


def is_packed(model: Model) -> bool:
    """Whether the model gets its attention with each call. If not, it takes the plain path."""
    return bool(text_config(model)._attn_implementation == PACKED_ATTENTION)


def keep_only_text(model: Model) -> None:
    """Removes a multimodal model's other parts, such as its vision tower."""
    decoder = model.get_decoder()
    parts = dict(model.base_model.named_children())
    if model.config is not text_config(model) and decoder in parts.values():
        for name, part in parts.items():
            if part not in (decoder, model.get_output_embeddings()):
                setattr(model.base_model, name, None)


def blocks_name(model: Model) -> str:
    """The name of the list of the model's layers, which is the largest list of modules in it."""
    lists: dict[str, nn.Module] = {
        name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)
    }
    return max(lists, key=lambda name: _size(lists[name]))


def blocks(model: Model) -> list[nn.Module]:
    """The model's layers."""
    return list(model.get_submodule(blocks_name(model)).children())


def shape_of(model: Model) -> Shape:
    config = text_config(model)
    embedding: Any = model.get_input_embeddings().weight
    hidden = config.hidden_size
    heads = getattr(config, "num_attention_heads", 1)
    return Shape(
        layers=len(blocks(model)),
        hidden=hidden,
        mlp=_mlp_width(config),
        heads=heads,
        key_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_size=head_size(config),
        vocabulary=embedding.shape[0],
        tied=model.get_output_embeddings().weight is embedding,
        context=context_tokens(config),
        packed=is_packed(model),
        counts=_count(model),
        family=config.model_type,
        window=getattr(config, "sliding_window", None),
        state_values=_state_values(config),
    )


def head_size(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // getattr(config, "num_attention_heads", 1)
    )


def context_tokens(config: Any) -> int:
    """The longest sequence whose every token the model treats the same, whatever follows it.

    Past its original context, LongRoPE changes its factors for all tokens. The sampler would have scored a
    sample's early tokens with one set, and the learner with the other.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):  # Each type of layer may have its own.
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            return int(settings["original_max_position_embeddings"])
    return int(getattr(config, "max_position_embeddings", None) or _ENDLESS)


def _state_values(config: Any) -> int:
    """The numbers that a sample's linear-attention layers carry from token to token, as in Qwen3.5."""
    layers = (getattr(config, "layer_types", None) or []).count("linear_attention")
    if not hasattr(config, "linear_num_value_heads"):
        return 0
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    convolved = (2 * keys + values) * config.linear_conv_kernel_dim
    return int(layers * (values * config.linear_key_head_dim + convolved))


def _experts_per_token(config: Any) -> int:
    return int(getattr(config, "num_experts_per_tok", None) or 0)


def _mlp_width(config: Any) -> int:
    """The values that an MLP makes of a token. Each of its experts also gets a copy of it."""
    width = getattr(config, "intermediate_size", None)
    dense = width if isinstance(width, int) else 4 * config.hidden_size
    expert = getattr(config, "moe_intermediate_size", None) or dense
    return int(max(dense, _experts_per_token(config) * (expert + config.hidden_size)))


def _count(model: Model) -> TensorCounts:
    layers = blocks(model)
    chosen = _experts_per_token(text_config(model))
    active = 0
    adapter_width = 0
    for layer in layers:
        for name, weight in layer.named_parameters():
            has_experts = chosen and ".experts." in name and weight.ndim == 3
            active += weight.numel() // len(weight) * chosen if has_experts else weight.numel()
        for module in layer.modules():
            if isinstance(module, nn.Linear):
                adapter_width += module.in_features + module.out_features
    return TensorCounts(
        parameters=_size(model),
        layer_parameters=math.ceil(sum(map(_size, layers)) / len(layers)),
        active_parameters=math.ceil(active / len(layers)),
        adapter_width=math.ceil(adapter_width / len(layers)),
    )


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
