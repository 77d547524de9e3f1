"""A connection against real sockets: each way in which a server replies, or fails to."""

import resource
import ssl
import subprocess
from contextlib import asynccontextmanager, closing, suppress
from urllib.parse import urlsplit

import pytest
import trio
import trio.testing

from engine.errors import AzrError
from engine.sampling.sglang import connection
from engine.sampling.sglang.connection import Connection, CutOff, Unreachable
from engine.support.concurrency import background
from tests.runs import free_port

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\n\r\n"
UNTIL_CLOSED = b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\nhi"
HANG_UP = None  # after the reply before it


@asynccontextmanager
async def served(*replies, tls=None):
    """A connection to a server that gives these replies, and the calls that each of its sockets has had."""
    script = list(replies)
    sockets = []

    async def serve(stream):
        sockets.append(calls := [])
        with suppress(trio.BrokenResourceError):
            if tls:
                stream = trio.SSLStream(stream, tls, server_side=True, https_compatible=True)
            while call := await stream.receive_some():
                calls.append(call)
                await stream.send_all(script.pop(0))
                if script[:1] == [HANG_UP]:
                    script.pop(0)
                    return

    async with background() as nursery:
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, serve, listeners)
        _, port = listeners[0].socket.getsockname()
        url = urlsplit(f"{'https' if tls else 'http'}://127.0.0.1:{port}/base")
        with closing(Connection(url)) as opened:
            yield opened, sockets


async def call(opened):
    return await opened.call("POST", "generate", {"authorization": "Bearer key"}, b"{}")


async def test_calls_share_a_socket_and_keep_the_urls_path():
    async with served(OK, CHUNKED) as (opened, sockets):
        assert [await call(opened), await call(opened)] == [(200, b"hi")] * 2
    [[first, _]] = sockets
    assert first.startswith(b"POST /base/generate HTTP/1.1\r\n")
    assert first.endswith(b"authorization: Bearer key\r\n\r\n{}")


@pytest.mark.parametrize("reply", [OK, UNTIL_CLOSED])
async def test_a_socket_that_the_server_has_closed_is_not_used_again(reply):
    async with served(reply, HANG_UP, OK) as (opened, sockets):
        assert await call(opened) == (200, b"hi")
        await trio.testing.wait_all_tasks_blocked()
        assert await call(opened) == (200, b"hi")
    assert len(sockets) == 2


async def test_a_socket_is_given_up_before_the_server_would_drop_it(mock_clock):
    async with served(OK, OK) as (opened, sockets):
        await call(opened)
        mock_clock.jump(4)
        await call(opened)
    assert len(sockets) == 2


@pytest.mark.parametrize("reply", [b"", OK[:9], OK[:-1], CHUNKED[:-5], b"SSH-2.0\r\n\r\n"])
async def test_part_of_a_reply_is_none_and_the_next_call_works(reply):
    async with served(reply, HANG_UP, OK) as (opened, _):
        with pytest.raises(CutOff):
            await call(opened)
        assert await call(opened) == (200, b"hi")


async def test_a_cancelled_call_closes_its_socket_and_leaves_nothing_for_the_next():
    async with served(OK.replace(b"hi", b"x"), OK) as (opened, sockets):
        async with background(lambda: call(opened)):
            await trio.testing.wait_all_tasks_blocked(0.05)
        assert await call(opened) == (200, b"hi")
    assert list(map(len, sockets)) == [1, 1]


async def test_a_port_with_no_server_is_unreachable():
    with pytest.raises(Unreachable, match="refused"):
        await call(Connection(urlsplit(f"http://127.0.0.1:{free_port()}")))


async def test_a_want_of_descriptors_is_not_blamed_on_the_server():
    opened = Connection(urlsplit(f"http://127.0.0.1:{free_port()}"))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(AzrError, match="ulimit"):
            await call(opened)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def certificate(tmp_path):
    """A file with a key and a certificate for the loopback address, signed by itself."""
    file = tmp_path / "server.pem"
    command = "openssl req -x509 -newkey ed25519 -noenc -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", file, "-out", file], check=True, capture_output=True)
    yield file
    connection._tls_context.cache_clear()


async def test_https_needs_a_certificate_that_is_trusted(certificate, monkeypatch):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate)
    async with served(OK, OK, tls=tls) as (opened, sockets):
        with pytest.raises(Unreachable, match="certificate verify failed"):
            await call(opened)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        connection._tls_context.cache_clear()
        assert [await call(opened), await call(opened)] == [(200, b"hi")] * 2
    assert list(map(len, sockets)) == [0, 2]
