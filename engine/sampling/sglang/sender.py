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
from safetensors import safe_open
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from engine.messages import Bucket, SenderSetup, Weights
from engine.model.files import WEIGHTS
from engine.model.loading import pick_device, torch_dtype
from engine.node.link import EngineLink, run_child

_BUCKET_BYTES = 512 << 20  # which the server must have free beside its cache
_PATIENCE = timedelta(days=1)  # The fleet has the deadline, and ends this process.


def main() -> None:
    engine: EngineLink[Weights] = EngineLink(SenderSetup, Weights)
    device = pick_device()
    group = _open_group(engine, device)
    limit = _BUCKET_BYTES // torch_dtype(engine.setup.dtype).itemsize
    while True:
        with safe_open(Path(engine.inbox.get().folder) / WEIGHTS, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
            buckets = fill_buckets(shapes, limit)
            engine.send(buckets)
            for bucket in buckets:
                flat = torch.cat([file.get_tensor(name).flatten().to(device) for name in bucket])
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
