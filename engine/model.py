"""Loads a transformers model whose attention is supplied with each call.

The learner and the built-in sampler both run the model's own code on one flat row of tokens. All that they
change is which keys a query sees. Shapes are in the names: T tokens, H query heads, K key heads, D the head
size, E the hidden size, V the vocabulary.
"""

import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engine.errors import AzrError

# (layer, query_THD, key_TKD, value_TKD, scale) -> output_THD
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]
Model = transformers.PreTrainedModel

_LOGIT_TRANSFORMS = ("attn_logit_softcapping", "final_logit_softcapping", "logit_scale", "logits_scaling")


def pick_device() -> torch.device:
    """The GPU that this process was given, if any."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        return torch.device("cuda", torch.cuda.current_device())
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        raise AzrError(
            f"torch {torch.__version__} cannot use this node's GPUs. Install a build that suits the driver, "
            'or set device = "cpu".'
        )
    return torch.device("cpu")


def compute_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it: emulated, it is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def load_model(folder: str, dtype: torch.dtype | str, longest: int) -> Model:
    """Refuses a model that would give other logits here than in transformers, on up to `longest` tokens."""
    transformers.logging.disable_progress_bar()
    model: Model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    config = model.config
    plain = (
        model._supports_attention_backend
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and (getattr(config, "sliding_window", None) or longest) >= longest
        and all(getattr(config, name, None) in (None, 1) for name in _LOGIT_TRANSFORMS)
        and getattr(model.get_output_embeddings(), "bias", None) is None
    )
    if not plain:
        raise AzrError(
            f"azr cannot train this {config.model_type} model: it needs full attention in every layer and "
            "logits with no bias, cap or scale, as in Llama, Qwen2 and Qwen3."
        )
    model.set_attn_implementation("azr")
    model.eval()  # no dropout: the learner must see the policy that was sampled
    return model


def hidden_states(model: Model, tokens_T: Tensor, positions_T: Tensor, attend: Attend) -> Tensor:
    output = model.base_model(tokens_T[None], position_ids=positions_T[None], use_cache=False, attend=attend)
    hidden_TE: Tensor = output.last_hidden_state[0]
    return hidden_TE


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    flat = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return attend(layer.layer_idx, next(flat), next(flat), next(flat), options.get("scaling"))[None], None


transformers.AttentionInterface.register("azr", _attention)


class Causal:
    """Attention over runs of tokens that lie end to end, with no padding and no mask between runs.

    Run i has `queries[i]` tokens. They are the last of its `keys[i]` keys, which `key_index` picks from the
    row, so that several runs can follow one prompt. Without it, a run sees itself alone.
    """

    def __init__(
        self,
        queries: Sequence[int],
        device: torch.device,
        keys: Sequence[int] | None = None,
        key_index: Tensor | None = None,
    ) -> None:
        self._queries, self._keys, self._key_index = list(queries), list(keys or queries), key_index
        self._starts = [
            torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)
            for sizes in (self._queries, self._keys)
        ]

    def __call__(self, _layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self._key_index is not None:
            key, value = key.index_select(0, self._key_index), value.index_select(0, self._key_index)
        if query.is_cuda and query.dtype == torch.bfloat16:
            return self._flash(query, key, value, scale)
        # In fp32, because in bf16 a CPU compiles new kernels for each new length.
        keys, values = key.float().split(self._keys), value.float().split(self._keys)
        runs = zip(query.float().split(self._queries), keys, values, strict=True)
        return torch.cat([_attend_run(*run, scale) for run in runs]).to(query.dtype)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        key, value = (kv.repeat_interleave(query.shape[1] // kv.shape[1], dim=1) for kv in (key, value))
        longest = max(self._queries), max(self._keys)
        query_starts, key_starts = self._starts
        output = varlen_attn(
            query, key, value, query_starts, key_starts, *longest, scale=scale, window_size=(-1, 0)
        )
        assert isinstance(output, Tensor)
        return output


def _attend_run(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    earlier = len(key) - len(query)
    mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril(earlier) if earlier else None
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = scaled_dot_product_attention(
        query, key, value, mask, is_causal=not earlier, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)
