"""The engine's side of a weight broadcast: it tells the server what the sender is about to send."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
import trio

from engine.config import Precision
from engine.errors import AzrError
from engine.messages import Bucket, SenderSetup, Weights
from engine.node.link import ChildLink
from engine.sampling.sglang.http import Client

# The sender first names its port. It then answers each version with the buckets that it will send.
SenderReply = int | list[Bucket]
GROUP = "azr"


class _Info(msgspec.Struct):
    """What azr reads of `server_info`. The rest may hold the server's keys."""

    tp_size: int


async def prepare(client: Client, dtype: Precision) -> SenderSetup:
    """Clears what an earlier sender may have left on the server, and describes the next one."""
    with suppress(AzrError):
        await client.post("end_weight_update")
    with suppress(AzrError):
        await client.post("destroy_weights_update_group", group_name=GROUP)
    info = msgspec.json.decode(await client.get("server_info"), type=_Info)
    found = await trio.socket.getaddrinfo(urlsplit(client.url).hostname, 9)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)  # IPv4, if it has that
    # Connecting a datagram socket sends nothing, and shows which of this node's addresses faces the server.
    with trio.socket.socket(family, socket.SOCK_DGRAM) as probe:
        await probe.connect(address)
        return SenderSetup(probe.getsockname()[0], GROUP, 1 + info.tp_size, dtype)


async def join(client: Client, sender: ChildLink[SenderReply], setup: SenderSetup, backend: str) -> None:
    """Has the server's ranks join the sender's group."""
    await client.post(
        "init_weights_update_group",
        master_address=setup.host,
        master_port=await sender.receive(),
        rank_offset=1,
        world_size=setup.size,
        group_name=setup.group,
        backend=backend,
    )


async def transfer(
    client: Client, sender: ChildLink[SenderReply], dtype: Precision, weights: Weights
) -> None:
    await client.post("begin_weight_update")
    await sender.send(weights)
    buckets = await sender.receive()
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
