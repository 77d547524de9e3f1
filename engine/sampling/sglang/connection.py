"""One HTTP/1.1 connection: h11 over a trio stream.

A full client's pool, locks and tracing took more of the engine's time than all of the algorithm.
"""

import errno
import math
import ssl
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple
from urllib.parse import SplitResult, quote

import h11
import trio

from engine.errors import AzrError, first

_CONNECT_SECONDS = 30  # Only connecting has a limit here. A call's deadline is its caller's.
_IDLE_SECONDS = 3  # SGLang drops a connection that has been idle for 5.
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Unreachable(Exception):
    """No connection could be made."""


class CutOff(Exception):
    """A call got no whole reply."""


class HttpReply(NamedTuple):
    status: int
    body: bytes


class Connection:
    """Makes one call at a time. It connects when it must, and so outlasts any failure."""

    def __init__(self, url: SplitResult) -> None:
        self._url = url
        self._protocol = h11.Connection(h11.CLIENT)
        self._socket: trio.SocketStream | None = None
        self._stream: trio.abc.Stream | None = None  # the socket, or TLS over it
        self._fresh_until = -math.inf

    async def call(self, method: str, route: str, headers: Mapping[str, str], body: bytes) -> HttpReply:
        framing = {"host": self._url.netloc, "content-length": str(len(body))}
        target = quote(f"{self._url.path}/{route}", safe="/%")
        try:
            stream = await self._ready_stream()
            request = h11.Request(method=method, target=target, headers=[*framing.items(), *headers.items()])
            await self._send(stream, request, body)
            reply = await self._receive(stream)
        except BaseException as failure:
            self.close()
            if isinstance(failure, trio.BrokenResourceError | h11.RemoteProtocolError):
                raise CutOff(_cause(failure)) from None
            raise
        if self._protocol.our_state is self._protocol.their_state is h11.DONE:
            self._protocol.start_next_cycle()
            self._fresh_until = trio.current_time() + _IDLE_SECONDS
        else:
            self.close()
        return reply

    def close(self) -> None:
        if self._socket:
            self._socket.socket.close()
        self._socket = None
        self._stream = None

    async def _ready_stream(self) -> trio.abc.Stream:
        if self._socket and self._stream:
            was_dropped = self._socket.socket.is_readable()
            if trio.current_time() < self._fresh_until and not was_dropped:
                return self._stream
        self.close()
        with trio.move_on_after(_CONNECT_SECONDS):
            self._stream = await self._connect()
            self._protocol = h11.Connection(h11.CLIENT)
            return self._stream
        raise Unreachable(f"no answer in {_CONNECT_SECONDS} s")

    async def _connect(self) -> trio.abc.Stream:
        host = self._url.hostname or ""
        port = self._url.port or _DEFAULT_PORTS[self._url.scheme]
        try:
            self._socket = await trio.open_tcp_stream(host, port)
            if self._url.scheme == "http":
                return self._socket
            secured = trio.SSLStream(
                self._socket, _tls_context(), server_hostname=host, https_compatible=True
            )
            await secured.do_handshake()
        except (OSError, trio.BrokenResourceError) as failure:
            if getattr(_root(failure), "errno", None) == errno.EMFILE:  # The server is not to blame.
                raise AzrError("Each open sample needs a socket. Raise the limit, `ulimit -Hn`.") from None
            raise Unreachable(_cause(failure)) from None
        return secured

    async def _send(self, stream: trio.abc.Stream, request: h11.Request, body: bytes) -> None:
        events = (request, h11.Data(body), h11.EndOfMessage())
        message = b"".join(self._protocol.send(event) or b"" for event in events)
        with suppress(trio.BrokenResourceError):  # A server may refuse a call before it has read all of it.
            await stream.send_all(message)

    async def _receive(self, stream: trio.abc.Stream) -> HttpReply:
        status = 0
        parts = []
        while True:
            match event := self._protocol.next_event():
                case h11.NEED_DATA:
                    data = bytes(await stream.receive_some())
                    if not data and not status:
                        raise CutOff("it closed the connection without a reply")
                    self._protocol.receive_data(data)
                case h11.Response():
                    status = event.status_code
                case h11.Data():
                    parts.append(event.data)
                case h11.EndOfMessage():
                    return HttpReply(status, b"".join(parts))


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _root(failure: BaseException) -> BaseException:
    """The error that lies beneath trio's own."""
    return first(failure.__cause__ or failure)


def _cause(failure: BaseException) -> str:
    root = _root(failure)
    return str(root).rstrip(".") or type(root).__name__
