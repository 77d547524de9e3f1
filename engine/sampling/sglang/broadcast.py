"""The engine's side of a weight broadcast: it tells the server what the courier is about to send."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
import trio

from engine.config import Precision
from engine.errors import AzrError
from engine.messages import Bucket, CourierSetup, Weights
from engine.node.link import Link
from engine.sampling.sglang.http import Client

# The courier first names its port. It then answers each version with the buckets that it will send.
CourierReply = int | list[Bucket]
GROUP = "azr"


class _Info(msgspec.Struct):
    """The rest of `server_info` may hold the server's keys, and is never read."""

    tp_size: int


async def prepare(client: Client, dtype: Precision) -> CourierSetup:
    """Clears what an earlier run or courier may have left on the server."""
    with suppress(AzrError):
        await client.post("end_weight_update")
    with suppress(AzrError):
        await client.post("destroy_weights_update_group", group_name=GROUP)
    info = msgspec.json.decode(await client.get("server_info"), type=_Info)
    # Connecting a datagram socket sends nothing, and shows which of this node's addresses faces the server.
    with trio.socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        await probe.connect((urlsplit(client.url).hostname, 9))
        return CourierSetup(probe.getsockname()[0], GROUP, 1 + info.tp_size, dtype)


async def join(client: Client, courier: Link[CourierReply], setup: CourierSetup, backend: str) -> None:
    await client.post(
        "init_weights_update_group",
        master_address=setup.host,
        master_port=await courier.receive(),
        rank_offset=1,
        world_size=setup.size,
        group_name=setup.group,
        backend=backend,
    )


async def transfer(client: Client, courier: Link[CourierReply], dtype: Precision, weights: Weights) -> None:
    await client.post("begin_weight_update")
    await courier.send(weights)
    buckets = await courier.receive()
    assert isinstance(buckets, list)
    for bucket in buckets:
        await client.post(
            "update_weights_from_distributed",
            group_name=GROUP,
            load_format="flattened_bucket",
            names=list(bucket),
            shapes=list(bucket.values()),
            dtypes=[dtype] * len(bucket),
            weight_version=str(weights.version),
            flush_cache=bucket is buckets[-1],
        )
    await client.post("end_weight_update")
