"""Brokered calls on sockets. A job's processes can reach each other, and nothing else.

The broker cannot use a descriptor of the caller's. So it binds or connects a new socket, and puts
that in the place of the caller's.
"""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
from dataclasses import dataclass

from autograder.sandbox.linux.broker.file_calls import pinned_inside
from autograder.sandbox.linux.broker.request import Request, failure
from autograder.sandbox.scratch import Scratch

_INTERNET = (socket.AF_INET, socket.AF_INET6)
_FIRST_HOST = ipaddress.IPv4Address("127.128.0.0")  # every process id fits above this
_LONGEST_ADDRESS = 128
_MOST_PORTS = 400  # each takes one of the broker's descriptors, so the oldest are let go
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class _Address:
    family: int
    port: int = 0
    path: str = ""


class _Loopback:
    """The loopback address and the ports that are this job's own.

    Each job has another address, so that two can both use port 29500. A port is held until the
    job ends, so that no other program can come to listen on it.
    """

    def __init__(self) -> None:
        self._host = str(_FIRST_HOST + os.getpid())
        self._holders: dict[int, socket.socket] = {}

    def address(self, family: int, port: int) -> tuple[str, int]:
        return self._host if family == socket.AF_INET else f"::ffff:{self._host}", port

    def holds(self, port: int) -> bool:
        return port in self._holders

    def hold(self, port: int) -> int:
        """Port 0 asks for a new one. Raises for a port on which another program listens."""
        if self.holds(port):
            return port
        with contextlib.ExitStack() as on_error:
            holder = on_error.enter_context(socket.socket())
            holder.bind((self._host, port))
            on_error.pop_all()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # now that it is ours alone
        port = holder.getsockname()[1]
        self._holders[port] = holder
        if len(self._holders) > _MOST_PORTS:
            self._holders.pop(next(iter(self._holders))).close()
        return port


class SocketCalls:
    def __init__(self, scratch: Scratch, allow_tcp: bool) -> None:
        self._scratch, self._allow_tcp = scratch, allow_tcp
        self._loopback = _Loopback()
        self._parking_port = 0

    def new(self, request: Request) -> int:
        """A TCP socket starts out bound to loopback, or `listen` would open it to the network."""
        kind = request.integer(1)
        if not self._loopback.holds(self._parking_port):
            self._parking_port = self._loopback.hold(0)
        with self._bound(request.integer(0), self._parking_port) as new:
            new.setblocking(not kind & socket.SOCK_NONBLOCK)
            return request.give(new.fileno(), close_on_exec=bool(kind & socket.SOCK_CLOEXEC))

    def bind(self, request: Request) -> int | None:
        address = self._address(request)
        if address.family not in _INTERNET:
            # Landlock guards where a socket file is made, and a TCP socket cannot be bound again.
            return None
        with self._bound(address.family, address.port) as bound:
            return _replace(request, bound)

    def connect(self, request: Request) -> int:
        address = self._address(request)
        if address.family in _INTERNET:
            if not self._loopback.holds(address.port):
                raise failure(errno.ECONNREFUSED)
            with _tcp_socket(address.family) as connected:
                connected.settimeout(_CONNECT_SECONDS)
                connected.connect(self._loopback.address(address.family, address.port))
                return _replace(request, connected)
        if not address.path:  # an abstract name, which every process of the machine shares
            raise failure(errno.EACCES)
        with (
            pinned_inside(request.resolved(address.path), self._scratch) as pinned,
            socket.socket(socket.AF_UNIX) as connected,
        ):
            # With a timeout of Python's, a full backlog would fail at once and not be waited for.
            wait = struct.pack("ll", _CONNECT_SECONDS, 0)
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, wait)
            connected.connect(pinned)
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, bytes(len(wait)))
            return _replace(request, connected)

    def _bound(self, family: int, port: int) -> socket.socket:
        address = self._loopback.address(family, self._loopback.hold(port))
        bound = _tcp_socket(family)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        bound.bind(address)
        return bound

    def _address(self, request: Request) -> _Address:
        """The call's address. Raises for one on another machine."""
        size = min(max(request.integer(2), 0), _LONGEST_ADDRESS)
        data = request.memory(1, size).ljust(_LONGEST_ADDRESS, b"\0")
        (family,) = struct.unpack_from("H", data)
        if family == socket.AF_UNIX:
            return _Address(family, path=os.fsdecode(data[2:].partition(b"\0")[0]))
        if family not in _INTERNET:
            return _Address(family)
        host = ipaddress.ip_address(data[4:8] if family == socket.AF_INET else data[8:24])
        host = getattr(host, "ipv4_mapped", None) or host
        if not (self._allow_tcp and (host.is_loopback or host.is_unspecified)):
            raise failure(errno.ENETUNREACH)
        return _Address(family, port=struct.unpack_from("!H", data, 2)[0])


def _tcp_socket(family: int) -> socket.socket:
    new = socket.socket(family)
    new.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # gloo sets it before it connects
    if family == socket.AF_INET6:
        new.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return new


def _replace(request: Request, new: socket.socket) -> int:
    """Put `new` in the place of the call's socket, with that socket's flags."""
    descriptor = request.integer(0)
    with open(f"/proc/{request.thread}/fdinfo/{descriptor}", encoding="ascii") as lines:
        flags = next(int(line.split()[1], 8) for line in lines if line.startswith("flags:"))
    new.setblocking(not flags & os.O_NONBLOCK)
    request.give(new.fileno(), close_on_exec=bool(flags & os.O_CLOEXEC), in_place_of=descriptor)
    return 0
