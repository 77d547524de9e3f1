"""Length-prefixed msgpack over a Unix socket: trio on the engine's end, blocking calls on the child's."""

import gc
import importlib
import os
import secrets
import socket
import struct
import sys
import threading
import traceback
from queue import SimpleQueue
from typing import Any

import msgspec
import trio

_LENGTH = struct.Struct("<Q")
_PEER = struct.Struct("iII")  # pid, uid, gid
_SEND_BYTES = 1 << 18
_RECEIVE_BYTES = 1 << 16


def _frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class ChildLink[T]:
    """The engine's link to a child, which works while a task runs `hold`.

    Any task may send, and one receives. A broken link only waits, because the child's supervisor is about
    to report why it broke.
    """

    _socket: trio.socket.SocketType

    def __init__(self, incoming: Any) -> None:
        # An abstract address, which leaves no file and reaches a child through any launcher.
        self.address = f"azr-{secrets.token_hex(8)}"
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(incoming)
        self._connected = trio.Event()
        self._sending = trio.StrictFIFOLock()
        self._unsent = bytearray()
        self._unread = bytearray()

    async def hold(self, setup: object, task_status: trio.TaskStatus[None]) -> None:
        """Takes this user's first connection, and sends it `setup` ahead of all else."""
        self._unsent += _frame(setup)
        with trio.socket.socket(socket.AF_UNIX) as listener:
            await listener.bind(f"\0{self.address}")
            listener.listen()
            task_status.started()
            while True:
                self._socket, _ = await listener.accept()
                peer = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
                _, user, _ = _PEER.unpack(peer)
                if user == os.geteuid():
                    break
                self._socket.close()
        with self._socket:
            self._connected.set()
            await self._write(b"")
            await trio.sleep_forever()

    async def send(self, message: object) -> None:
        await self._write(_frame(message))

    async def receive(self) -> T:
        await self._connected.wait()
        (length,) = _LENGTH.unpack(await self._read(_LENGTH.size))
        return self._decoder.decode(await self._read(length))

    async def _write(self, frame: bytes) -> None:
        async with self._sending:
            await self._connected.wait()
            # What a cancelled sender leaves here goes out with the next message, so frames stay whole.
            self._unsent += frame
            while self._unsent:
                try:
                    sent = await self._socket.send(self._unsent[:_SEND_BYTES])
                except ConnectionError:
                    await trio.sleep_forever()
                del self._unsent[:sent]

    async def _read(self, size: int) -> bytearray:
        while len(self._unread) < size:
            try:
                data = await self._socket.recv(_RECEIVE_BYTES)
            except ConnectionError:
                data = b""
            if not data:
                await trio.sleep_forever()
            self._unread += data
        taken = self._unread[:size]
        del self._unread[:size]
        return taken


class EngineLink[T]:
    """A child's link to the engine. Any thread may send. The schedule bounds what `inbox` can hold."""

    def __init__(self, setup: type, incoming: Any) -> None:
        self._connection = socket.socket(socket.AF_UNIX)
        if self._connection.connect_ex(f"\0{sys.argv[1]}"):
            raise ConnectionError("the engine is not on this node, where rank 0 must run")
        self._file = self._connection.makefile("rb")
        self._sending = threading.Lock()
        self.inbox: SimpleQueue[T] = SimpleQueue()
        self.setup = self._read(setup)
        threading.Thread(target=self._listen, args=(incoming,), daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.sendall(_frame(message))

    def _read(self, kind: Any) -> Any:
        (length,) = _LENGTH.unpack(self._file.read(_LENGTH.size))
        return msgspec.msgpack.decode(self._file.read(length), type=kind)

    def _listen(self, kind: Any) -> None:
        while True:
            self.inbox.put(self._read(kind))


def run_child(module: str) -> None:
    """Runs a module's `main` as a child process.

    A failure in any thread ends the process, with its traceback last in the log.
    """

    def fail(error: BaseException | None) -> None:
        try:
            traceback.print_exception(error)
            sys.stderr.flush()
        finally:
            os._exit(1)

    threading.excepthook = lambda failure: fail(failure.exc_value)
    try:
        # Importing torch makes many objects that all stay. Collecting among them costs a second.
        gc.disable()
        main = importlib.import_module(module).main
        gc.freeze()
        gc.enable()
        main()
    except BaseException as error:
        fail(error)
