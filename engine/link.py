"""Length-prefixed msgpack over a Unix socket: trio on the engine's end, blocking calls on the child's."""

import os
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import msgspec
import trio

T = TypeVar("T")
_LENGTH = struct.Struct("<Q")


def _frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Link(Generic[T]):
    """The engine's end. Any task may send; one receives.

    A broken link only waits, because the child's supervisor is about to report why it broke.
    """

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(connection.dup()))
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(incoming)
        self._sending = trio.StrictFIFOLock()
        self._unsent = bytearray()
        self._unread = bytearray()

    async def send(self, message: object) -> None:
        async with self._sending:
            # What a cancelled sender leaves here goes out with the next message, so frames stay whole.
            self._unsent += _frame(message)
            while self._unsent:
                try:
                    del self._unsent[: await self._stream.socket.send(self._unsent[: 1 << 18])]
                except ConnectionError:
                    await trio.sleep_forever()

    async def receive(self) -> T:
        (length,) = _LENGTH.unpack(await self._read(_LENGTH.size))
        return self._decoder.decode(await self._read(length))

    async def _read(self, size: int) -> bytearray:
        while len(self._unread) < size:
            try:
                data = await self._stream.receive_some()
            except trio.BrokenResourceError:
                data = b""
            if not data:
                await trio.sleep_forever()
            self._unread += data
        taken = self._unread[:size]
        del self._unread[:size]
        return taken


class Port(Generic[T]):
    """The child's end. Any thread may send. What `inbox` can hold is bounded by the schedule."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._file = connection.makefile("rb")
        self._sending = threading.Lock()
        self.inbox: SimpleQueue[T] = SimpleQueue()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.sendall(_frame(message))

    def read(self, kind: Any) -> Any:
        (length,) = _LENGTH.unpack(self._file.read(_LENGTH.size))
        return msgspec.msgpack.decode(self._file.read(length), type=kind)

    def listen(self, kind: Any) -> None:
        while True:
            self.inbox.put(self.read(kind))


def serve(main: Callable[[Any, Port[Any]], None], setup: type, incoming: Any) -> None:
    """A child's entry point: runs `main` on the first message, with the others arriving in the inbox.

    A failure in any thread ends the process, with its traceback at the end of the log.
    """

    def fail(error: BaseException | None) -> None:
        traceback.print_exception(error)
        sys.stderr.flush()
        os._exit(1)

    threading.excepthook = lambda failure: fail(failure.exc_value)
    try:
        port: Port[Any] = Port(socket.socket(fileno=int(sys.argv[1])))
        first = port.read(setup)
        threading.Thread(target=port.listen, args=(incoming,), daemon=True).start()
        main(first, port)
    except Exception as error:
        fail(error)
