"""Measures what a backward pass needs, for layers that no formula here describes."""

from collections import Counter
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.model.shape import Activations
from engine.model.structure import Model, blocks, text_config

_LENGTHS = (256, 512, 768)


def measure_activations(skeleton: Model) -> Activations | None:
    """What the hungriest layers keep. None: the model cannot run without data."""
    skeleton.to("meta", torch.bfloat16)
    try:
        by_length = [_kept_bytes(skeleton, tokens) for tokens in _LENGTHS]
    except RuntimeError:
        return None
    # The part that does not grow with the length is the layer's weights.
    for_pair, for_token, _ = np.polyfit(_LENGTHS, by_length, deg=2)
    # A fused kernel keeps no scores, though the one that stands in for it here does.
    keeps_scores = text_config(skeleton)._attn_implementation == "eager"
    return Activations(token=round(max(for_token)), pair=round(max(for_pair)) if keeps_scores else 0)


def _kept_bytes(skeleton: Model, tokens: int) -> list[int]:
    """The bytes that each layer saves for its backward pass."""
    layers = blocks(skeleton)
    storages = {}  # They stay alive, so that no two have one id.
    kept: Counter[int] = Counter()
    layer_under_way = -1

    def enter(number: int, *_: object) -> None:
        nonlocal layer_under_way
        layer_under_way = number

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if id(storage) not in storages:
            storages[id(storage)] = storage
            kept[layer_under_way] += storage.nbytes()
        return tensor

    hooks = [layer.register_forward_pre_hook(partial(enter, number)) for number, layer in enumerate(layers)]
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        skeleton.get_decoder()(torch.zeros(1, tokens, dtype=torch.long, device="meta"))
    for hook in hooks:
        hook.remove()
    return [kept[number] for number in range(len(layers))]
