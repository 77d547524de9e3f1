"""The LoRA adapters on one SGLang server. Each version is an adapter of its own, loaded with no pause."""

import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from engine.messages import Weights
from engine.sampling.sglang.http import Client

_PREFIX = "azr-"


class LoadedAdapter(NamedTuple):
    name: str
    version: int


class _ModelCard(msgspec.Struct):
    id: str
    parent: str | None = None  # An adapter has one, and the base model has none.


class _ModelList(msgspec.Struct):
    data: list[_ModelCard]


class Adapters:
    """A request keeps the adapter that was current when it began, so several may be in use."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.current: LoadedAdapter | None = None
        self._users: Counter[str] = Counter()

    @contextmanager
    def use_current(self) -> Iterator[LoadedAdapter | None]:
        """Gives the current adapter, if there is one, and keeps it loaded inside the block."""
        adapter = self.current
        if adapter is None:
            yield None
            return
        self._users[adapter.name] += 1
        try:
            yield adapter
        finally:
            self._users -= Counter([adapter.name])

    async def load(self, weights: Weights) -> None:
        # A version's number can come again, after a restart or in another run. A name must not.
        name = f"{_PREFIX}{weights.version}-{secrets.token_hex(4)}"
        await self._client.post("load_lora_adapter", lora_name=name, lora_path=weights.folder)
        self.current = LoadedAdapter(name, weights.version)
        await self._unload_unused(name)

    async def _unload_unused(self, current: str) -> None:
        """Unloads azr's older adapters, an earlier run's too. One in use would hold up every later load."""
        listing = msgspec.json.decode(await self._client.get("v1/models"), type=_ModelList)
        for entry in listing.data:
            is_ours = entry.parent is not None and entry.id.startswith(_PREFIX)
            if is_ours and entry.id != current and entry.id not in self._users:
                await self._client.post("unload_lora_adapter", lora_name=entry.id)
