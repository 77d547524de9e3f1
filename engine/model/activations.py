"""Measures what a backward pass needs, for layers that no formula here describes."""

from collections import Counter
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from engine.model.structure import Model, blocks

_TOKENS = 256


def layer_activation_bytes(skeleton: Model) -> int:
    """The bytes that the hungriest layer keeps for a token. 0: the model cannot run without data."""
    weights = {id(weight.untyped_storage()) for weight in skeleton.parameters()}
    storages = {}  # They stay alive, so that no two have one id.
    kept: Counter[int] = Counter()
    layer_under_way = -1

    def enter(number: int, *_: object) -> None:
        nonlocal layer_under_way
        layer_under_way = number

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if id(storage) not in weights and id(storage) not in storages:
            storages[id(storage)] = storage
            kept[layer_under_way] += storage.nbytes()
        return tensor

    for number, layer in enumerate(blocks(skeleton)):
        layer.register_forward_pre_hook(partial(enter, number))
    tokens_1T = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
    with suppress(RuntimeError), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        skeleton.to("meta", torch.bfloat16).get_decoder()(tokens_1T)
        return max(kept.values()) // _TOKENS
    return 0
