"""The weight sender: a process that broadcasts each published version to one SGLang server, in buckets.

It is apart from the learner so that a server that hangs in a broadcast stalls no rank and no other server.
"""

import math
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from engine.messages import Bucket, SenderSetup, Weights
from engine.model.files import WEIGHT_PARTS
from engine.model.loading import open_weights, pick_device, torch_dtype
from engine.node.link import EngineLink, run_child
from engine.node.sampler_memory import BUCKET_BYTES

_PATIENCE = timedelta(days=1)  # The fleet has the deadline, and ends this process.


def main() -> None:
    engine: EngineLink[Weights] = EngineLink(SenderSetup, Weights)
    device = pick_device()
    group = _open_group(engine, device)
    dtype = torch_dtype(engine.setup.dtype)
    buffer = None
    while True:
        with open_weights(Path(engine.inbox.get().folder), WEIGHT_PARTS) as tensors:
            shapes = {name: tensor.get_shape() for name, tensor in tensors.items()}
            buckets = fill_buckets(shapes, BUCKET_BYTES // dtype.itemsize)
            engine.send(buckets)
            if buffer is None:  # One serves for all, and the memory plan counts it.
                largest = max(sum(map(math.prod, bucket.values())) for bucket in buckets)
                buffer = torch.empty(largest, dtype=dtype, device=device)
            for bucket in buckets:
                sizes = [math.prod(shape) for shape in bucket.values()]
                flat = buffer[: sum(sizes)]
                for name, part in zip(bucket, flat.split(sizes), strict=True):
                    part.copy_(tensors[name][...].flatten())
                group.broadcast(flat.view(torch.uint8), 0).wait()
                if flat.is_cuda:
                    torch.cuda.synchronize()


def fill_buckets(shapes: Bucket, limit: int) -> list[Bucket]:
    """Groups tensors into buckets of at most `limit` values. Only a lone tensor may pass the limit."""
    buckets: list[Bucket] = []
    room = 0
    for name, shape in shapes.items():
        if math.prod(shape) > room:
            buckets.append({})
            room = limit
        buckets[-1][name] = shape
        room -= math.prod(shape)
    return buckets


def _open_group(engine: EngineLink[Weights], device: torch.device) -> Any:
    """Tells the engine the group's port, and waits for the server's ranks to join."""
    setup: SenderSetup = engine.setup
    listener = socket.create_server((setup.host, 0))  # or the store would listen on every interface
    port = listener.getsockname()[1]
    store: Store = TCPStore(
        setup.host,
        port,
        setup.size,
        is_master=True,
        timeout=_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    engine.send(port)
    for prefix in (setup.group, f"{setup.group}/", f"{device.type}/"):  # as torch names them on the server
        store = PrefixStore(prefix, store)
    if device.type == "cuda":
        return dist.ProcessGroupNCCL(store, 0, setup.size, dist.ProcessGroupNCCL.Options())
    return dist.ProcessGroupGloo(store, 0, setup.size, _PATIENCE)


if __name__ == "__main__":
    run_child("engine.sampling.sglang.sender")
