"""The host memory that each version's weights pass through, on their way to a file."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

_ALIGNMENT = 64  # in values, so that a tensor can be read in wider words than its own


def deal_tensors(tensors: Mapping[str, Tensor], count: int) -> list[dict[str, Tensor]]:
    """Divides tensors into `count` parts of like size."""
    parts: list[dict[str, Tensor]] = [{} for _ in range(count)]
    sizes = [0] * count
    for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
        smallest = sizes.index(min(sizes))
        parts[smallest][name] = tensors[name]
        sizes[smallest] += tensors[name].numel()
    return parts


def host_tensors(like: Mapping[str, Tensor], dtype: torch.dtype, pinned: bool) -> dict[str, Tensor]:
    """Empty tensors of these names and shapes, in one buffer. A GPU copies fastest to a `pinned` one."""
    sizes = [_ALIGNMENT * math.ceil(tensor.numel() / _ALIGNMENT) for tensor in like.values()]
    buffer = torch.empty(sum(sizes), dtype=dtype, pin_memory=pinned)
    return {
        name: part[: tensor.numel()].view(tensor.shape)
        for (name, tensor), part in zip(like.items(), buffer.split(sizes), strict=True)
    }
