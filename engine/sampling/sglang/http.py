"""Calls on one server, over as many connections as there are calls open."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import httpx2
import msgspec
import trio

from engine.errors import AzrError, Died

API_KEY = "AZR_SGLANG_API_KEY"
ADMIN_KEY = "AZR_SGLANG_ADMIN_KEY"
_PLAIN_ROUTES = ("generate", "health", "model_info", "server_info", "v1/models")
# Only connecting has a limit here. A call's deadline is its caller's.
_TIMEOUT = {"timeout": httpx2.Timeout(None, connect=30).as_dict()}


class Fault(AzrError):
    """A failure that another try may not meet."""


@cache
def _connector() -> Callable[[], httpx2.AsyncBaseTransport]:
    limits = httpx2.Limits(keepalive_expiry=3)  # The server drops a connection that has been idle for 5 s.
    return partial(httpx2.AsyncHTTPTransport, verify=httpx2.create_ssl_context(), limits=limits)


class Client:
    """An HTTP client for one server. Keys come from the environment, unless one is given.

    Each connection has a pool to itself, because a pool's work for a call grows with its size.
    """

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = url.rstrip("/")
        self._key = key or os.environ.get(API_KEY, "").strip()
        self._admin_key = key or os.environ.get(ADMIN_KEY, "").strip() or self._key
        if not all(secret.isascii() and secret.isprintable() for secret in (self._key, self._admin_key)):
            raise AzrError(f"{API_KEY} or {ADMIN_KEY} holds a character that an HTTP header cannot.")
        self._idle: list[httpx2.AsyncBaseTransport] = []

    async def get(self, route: str) -> bytes:
        return await self._call("GET", route, b"")

    async def post(self, route: str, **body: Any) -> bytes:
        return await self._call("POST", route, msgspec.json.encode(body))

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            while self._idle:
                await self._idle.pop().aclose()

    async def _call(self, method: str, route: str, body: bytes) -> bytes:
        headers = {"content-type": "application/json"}
        key = self._key if self._key and route in _PLAIN_ROUTES else self._admin_key
        if key:
            headers["authorization"] = f"Bearer {key}"
        request = httpx2.Request(
            method, f"{self.url}/{route}", headers=headers, content=body, extensions=_TIMEOUT
        )
        connection = self._idle.pop() if self._idle else _connector()()
        try:
            response = await connection.handle_async_request(request)
            await response.aread()
        except httpx2.TransportError as error:
            kind = Died if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout) else Fault
            cause = str(error).rstrip(".") or type(error).__name__
            raise kind(f"Cannot reach SGLang at {self.url}: {cause}.") from None
        finally:
            self._idle.append(connection)
        if response.status_code == 403:
            raise AzrError(
                f"SGLang at {self.url} has no admin key, and so refuses /{route}. Start it with "
                f"--admin-api-key, and set {ADMIN_KEY}."
            )
        if response.status_code == 401:
            raise AzrError(
                f"SGLang at {self.url} refused the key for /{route}. Set {API_KEY} or {ADMIN_KEY}."
            )
        if response.status_code != 200:
            failure = Fault if response.is_server_error else AzrError
            raise failure(
                f"SGLang at {self.url} answered /{route} with {response.status_code}: {response.text[:400]}"
            )
        return response.content
