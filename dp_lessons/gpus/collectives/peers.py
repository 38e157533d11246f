"""Connections between the ranks of one job. A rank that ends, in any way, closes its own."""

import contextlib
import json
import os
import secrets
import socket
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

Message = dict[str, Any]
_SIZES = struct.Struct("!IQ")  # of a message, and of the data that follows it
_LOOPBACK = "127.0.0.1"


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError
        rest = rest[count:]
    return data


class Peers:
    """Sends to the other ranks, and calls `receive` from threads of its own.

    Nobody waits for a rank to join: the later of two ranks connects to the earlier, and is then
    sent what was kept for it. Each direction has a socket of its own, because closing one that
    has unread data would drop what it has yet to deliver.
    """

    def __init__(self, rank: int, receive: Callable[[int, Message, bytearray], None]) -> None:
        self._rank, self._receive = rank, receive
        self._outgoing: dict[int, socket.socket] = {}
        self._backlog: dict[int, list[bytes]] = defaultdict(list)
        self._locks: dict[int, threading.Lock] = {}
        self._sockets: list[socket.socket] = []
        self._token = secrets.token_bytes(16)

    def join(self, store: Any) -> None:
        listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self._sockets.append(listener)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        own = [self._rank, socket.gethostname(), listener.getsockname()[1], self._token.hex()]
        order = store.add("joined", 1)
        store.set(f"address/{order}", json.dumps(own))
        for earlier in range(1, order):
            rank, host, port, token = json.loads(store.get(f"address/{earlier}"))
            if host != own[1]:
                raise RuntimeError(
                    f"Rank {rank} is on {host} and rank {self._rank} on {own[1]}. Simulated ranks "
                    "must share a computer; `dp-lessons run --nodes` simulates several."
                )
            try:
                # In this order, the earlier rank has sent what it kept before it hears from this
                # one, and so before it can finish a call and leave.
                for sends in (False, True):
                    connection = socket.create_connection((_LOOPBACK, port))
                    connection.sendall(bytes.fromhex(token) + struct.pack("!I?", self._rank, sends))
                    self._attach(rank, connection, sends)
            except OSError:
                self._receive(rank, {"left": []}, bytearray())

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = listener.accept()
                with contextlib.suppress(OSError):
                    connection.settimeout(10)
                    if secrets.compare_digest(bytes(_read(connection, 16)), self._token):
                        rank, it_sends = struct.unpack("!I?", _read(connection, 5))
                        self._attach(rank, connection, not it_sends)

    def _attach(self, rank: int, connection: socket.socket, sends: bool) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._sockets.append(connection)
        if not sends:
            threading.Thread(target=self._listen, args=(rank, connection), daemon=True).start()
            return
        with self._locks.setdefault(rank, threading.Lock()):
            self._outgoing[rank] = connection
            for data in self._backlog.pop(rank, ()):
                connection.sendall(data)

    def _listen(self, rank: int, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                text, data = _SIZES.unpack(_read(connection, _SIZES.size))
                self._receive(rank, json.loads(_read(connection, text)), _read(connection, data))
        self._receive(rank, {"left": []}, bytearray())

    def has_joined(self, rank: int) -> bool:
        return rank in self._outgoing

    def send(self, rank: int, message: Message, data: Sequence[memoryview] = ()) -> None:
        text = json.dumps(message).encode()
        parts = [_SIZES.pack(len(text), sum(part.nbytes for part in data)) + text, *data]
        with self._locks.setdefault(rank, threading.Lock()):
            if rank not in self._outgoing:
                self._backlog[rank].append(b"".join(parts))  # type: ignore[arg-type]
                return
            with contextlib.suppress(OSError):  # it has left, which its listener reports
                for part in parts:
                    self._outgoing[rank].sendall(part)  # type: ignore[arg-type]

    def close(self) -> None:
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def drop_after_fork(self) -> None:
        """A forked worker must not keep its parent's connections open."""
        for connection in self._sockets:
            if connection.fileno() >= 0:
                os.close(connection.detach())
