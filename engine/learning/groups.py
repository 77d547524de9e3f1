"""Groups through which the ranks talk without their GPUs. Each thread that does so needs its own."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

PATIENCE = timedelta(days=30)  # The engine's stall watch is the deadline of every wait in a rank.


def new_host_group() -> dist.ProcessGroup:
    group = dist.new_group(backend="gloo", timeout=PATIENCE)
    assert isinstance(group, dist.ProcessGroup)  # Every rank is a member.
    return group


def from_first_rank(value: object, group: dist.ProcessGroup) -> Any:
    """Gives every rank the value of rank 0."""
    box = [value]
    dist.broadcast_object_list(box, 0, group)
    return box[0]
