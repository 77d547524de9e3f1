"""Calls on one server, over as many connections as there are calls open."""

import os
from typing import Any
from urllib.parse import urlsplit

import msgspec

from engine.errors import AzrError, Died
from engine.sampling.sglang.connection import Connection, CutOff, Unreachable

API_KEY = "AZR_SGLANG_API_KEY"
ADMIN_KEY = "AZR_SGLANG_ADMIN_KEY"
_PLAIN_ROUTES = ("generate", "health", "model_info", "server_info", "v1/models")


class Fault(AzrError):
    """A failure that another try may not meet."""


class Client:
    """An HTTP client for one server. Keys come from the environment, unless one is given."""

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = url.rstrip("/")
        self._key = key or os.environ.get(API_KEY, "").strip()
        self._admin_key = key or os.environ.get(ADMIN_KEY, "").strip() or self._key
        if not all(secret.isascii() and secret.isprintable() for secret in (self._key, self._admin_key)):
            raise AzrError(f"{API_KEY} or {ADMIN_KEY} holds a character that an HTTP header cannot.")
        self._idle: list[Connection] = []

    async def get(self, route: str) -> bytes:
        return await self._call("GET", route, b"")

    async def post(self, route: str, **body: Any) -> bytes:
        return await self._call("POST", route, msgspec.json.encode(body))

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _call(self, method: str, route: str, body: bytes) -> bytes:
        headers = {"content-type": "application/json"}
        key = self._key if self._key and route in _PLAIN_ROUTES else self._admin_key
        if key:
            headers["authorization"] = f"Bearer {key}"
        connection = self._idle.pop() if self._idle else Connection(urlsplit(self.url))
        try:
            reply = await connection.call(method, route, headers, body)
        except (Unreachable, CutOff) as error:
            kind = Died if isinstance(error, Unreachable) else Fault
            raise kind(f"Cannot reach SGLang at {self.url}: {error}.") from None
        finally:
            self._idle.append(connection)
        if reply.status == 403:
            raise AzrError(
                f"SGLang at {self.url} has no admin key, and so refuses /{route}. Start it with "
                f"--admin-api-key, and set {ADMIN_KEY}."
            )
        if reply.status == 401:
            raise AzrError(
                f"SGLang at {self.url} refused the key for /{route}. Set {API_KEY} or {ADMIN_KEY}."
            )
        if reply.status != 200:
            failure = Fault if reply.status >= 500 else AzrError
            text = reply.body.decode(errors="replace")[:400]
            raise failure(f"SGLang at {self.url} answered /{route} with {reply.status}: {text}")
        return reply.body
