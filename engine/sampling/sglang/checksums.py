"""Makes sure that a server has taken a version. It skips a name that it does not know, and reports success.

Its checksums depend on its device and its sharding, so they are only compared with its own.
"""

import re
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress

import msgspec
import trio

from engine.errors import AzrError
from engine.messages import Weights
from engine.sampling.sglang.http import Client

# How SGLang's name for a tensor may differ from the file's, in order. It stores many of them joined.
_RENAMINGS = {
    r"\.experts\.\d+\.(gate|up)_proj\.": ".experts.w13_",
    r"\.experts\.\d+\.down_proj\.": ".experts.w2_",
    r"\.[qkv]_proj\.": ".qkv_proj.",
    r"\.(gate|up)_proj\.": ".gate_up_proj.",
    r"\.in_proj_(qkv|z)\.": ".in_proj_qkvz.",
    r"\.in_proj_[ab]\.": ".in_proj_ba.",
    r"^model\.language_model\.": "model.",
    r"\.self_attn\.": ".",
}
_RESTORE_SECONDS = 30
Transfer = Callable[[Weights], Awaitable[object]]
_Checksums = dict[str, list[str]]  # by tensor, from each of the server's ranks


class CheckedPush:
    """Puts versions into one server, which must be paused."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._fingerprints: dict[str, int] = {}
        self._checksums: _Checksums = {}

    async def push(self, weights: Weights, transfer: Transfer) -> None:
        await transfer(weights)
        checksums = await self._read()
        theirs = {name: _name_in_server(name, checksums) for name in weights.fingerprints}
        self._refuse(weights, [name for name in theirs if theirs[name] not in checksums])

        if self._fingerprints:
            # What the learner has changed must have changed here.
            changed = [name for name in theirs if weights.fingerprints[name] != self._fingerprints.get(name)]
            ignored = [name for name in changed if checksums[theirs[name]] == self._checksums[theirs[name]]]
        elif theirs:
            # What it held is unknown. So it scrambles the tensors, and a second push must restore them.
            others = sorted(checksums.keys() - theirs.values())
            await self._scramble_and_restore(weights, transfer, spared=others)
            restored = await self._read()
            ignored = [name for name in theirs if restored[theirs[name]] != checksums[theirs[name]]]
        else:
            return
        self._refuse(weights, ignored)
        self._fingerprints = weights.fingerprints
        self._checksums = checksums

    async def _scramble_and_restore(self, weights: Weights, transfer: Transfer, spared: list[str]) -> None:
        try:
            await self._client.post("weights_checker", action="reset_tensors", skip_tensor_list=spared)
            await transfer(weights)
        except trio.Cancelled:
            # The server may be someone else's, so it is not left scrambled.
            with trio.move_on_after(_RESTORE_SECONDS, shield=True), suppress(AzrError):
                await transfer(weights)
            raise

    async def _read(self) -> _Checksums:
        reply = msgspec.json.decode(await self._client.post("weights_checker", action="checksum"))
        checksums: _Checksums = {}
        for rank in reply["ranks"]:
            for name, checksum in rank["checksums"].items():
                checksums.setdefault(name, []).append(checksum)
        return checksums

    def _refuse(self, weights: Weights, ignored: list[str]) -> None:
        if ignored:
            raise AzrError(
                f"SGLang at {self._client.url} reported loading version {weights.version}, but ignored "
                f"{ignored[0]}. It must serve the same model, unquantized, and see the weights at the same "
                "path. Start it again."
            )


def _name_in_server(name: str, known: Container[str]) -> str:
    for pattern, replacement in _RENAMINGS.items():
        if name in known:
            break
        name = re.sub(pattern, replacement, name)
    return name
