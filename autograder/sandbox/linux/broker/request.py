"""One system call that waits for the broker, through seccomp's user notifications."""

import ctypes
import errno
import fcntl
import os
import struct
from dataclasses import dataclass
from functools import cache

from autograder.sandbox.linux.syscall_numbers import this_architecture

_RECEIVE, _SEND, _IS_WAITING, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x80082102, 0x40182103
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_CONTINUE = 1
_REPLACE_DESCRIPTOR = 1
_LONGEST_PATH = 4096
CURRENT_FOLDER = -100  # AT_FDCWD


@cache
def _call_names() -> dict[int, str]:
    return {number: name for name, number in this_architecture().numbers.items()}


def failure(number: int) -> OSError:
    """The error that a handler raises to make the waiting call fail with it."""
    return OSError(number, os.strerror(number))


@dataclass(frozen=True)
class Request:
    listener: int
    id: int
    thread: int  # the caller's id
    name: str
    arguments: tuple[int, ...]

    @classmethod
    def receive(cls, listener: int) -> "Request":
        notification = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _RECEIVE, notification)
        id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        return cls(listener, id, thread, _call_names()[number], tuple(arguments))

    def integer(self, position: int) -> int:
        """An argument of C's type int, of which the kernel reads only the low 32 bits."""
        return ctypes.c_int(self.arguments[position]).value

    def memory(self, position: int, size: int) -> bytes:
        """What an argument points to. It is cut short where the caller's memory ends."""
        descriptor = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            data = os.pread(descriptor, size, self.arguments[position])
        except (OSError, OverflowError):
            raise failure(errno.EFAULT) from None
        finally:
            os.close(descriptor)
        # Had the caller ended, its id could have gone to another process by now.
        fcntl.ioctl(self.listener, _IS_WAITING, struct.pack("Q", self.id))
        return data

    def path(self, position: int, folder: int = CURRENT_FOLDER) -> str:
        """A path argument, as the broker can open it. `folder` is a descriptor of the caller's."""
        name = os.fsdecode(self.memory(position, _LONGEST_PATH).partition(b"\0")[0])
        return self.resolved(name, folder)

    def resolved(self, name: str, folder: int = CURRENT_FOLDER) -> str:
        start = "cwd" if folder == CURRENT_FOLDER else f"fd/{folder}"
        return os.path.join(f"/proc/{self.thread}/{start}", name)

    def give(self, descriptor: int, close_on_exec: bool, in_place_of: int | None = None) -> int:
        """Put a copy of a descriptor into the caller, and return its number there."""
        flags = 0 if in_place_of is None else _REPLACE_DESCRIPTOR
        new_flags = os.O_CLOEXEC if close_on_exec else 0
        message = struct.pack("QIIiI", self.id, flags, descriptor, in_place_of or 0, new_flags)
        return fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, bytearray(message))

    def answer(self, result: int | None) -> None:
        """End the call with this result. With None, the kernel carries the call out as usual."""
        flags = _CONTINUE if result is None else 0
        fcntl.ioctl(self.listener, _SEND, struct.pack("QqiI", self.id, result or 0, 0, flags))

    def fail(self, number: int) -> None:
        fcntl.ioctl(self.listener, _SEND, struct.pack("QqiI", self.id, 0, -number, 0))
