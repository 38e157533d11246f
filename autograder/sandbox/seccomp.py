"""A system-call filter for what Landlock leaves open: sockets, and files' modes and times."""

import ctypes
import errno
import platform
import struct
from collections.abc import Sequence
from typing import NamedTuple

from autograder.sandbox import linux


class _Calls(NamedTuple):
    architecture: int
    socket: int
    chmod: tuple[int, ...]
    metadata: tuple[int, ...]  # the chown, utime and xattr families, and truncate


_IO_URING_SETUP = 425  # a ring can open sockets without calling socket()
_NEWER_CHMOD, _NEWER_METADATA = (452,), (463, 466, 469)
_FIRST_X32_CALL = 0x40000000
_CALLS = {
    "x86_64": _Calls(
        0xC000003E,
        41,
        (90, 91, 268),
        (76, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 280),
    ),
    "aarch64": _Calls(0xC00000B7, 198, (52, 53), (5, 6, 7, 14, 15, 16, 45, 54, 55, 88)),
}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW = 0x7FFF0000
_SKIP = 0x00050000  # report success and do nothing, so that shutil.copy still works
_REFUSE = _SKIP | errno.EACCES
_MODE_FILTER = 2


def restrict(socket_families: Sequence[int]) -> None:
    """Allow only sockets of the given families, and no change to a file's metadata."""
    calls = _CALLS.get(platform.machine())
    if calls is None:
        raise OSError(f"no system-call filter for {platform.machine()}")
    program = [
        _instruction(_LOAD, _ARCHITECTURE),
        *_return_unless(calls.architecture, _REFUSE),
        _instruction(_LOAD, _NUMBER),
        *_return_if(_FIRST_X32_CALL, _REFUSE, test=_IF_AT_LEAST),
    ]
    for number in (_IO_URING_SETUP, *calls.metadata, *_NEWER_METADATA):
        program += _return_if(number, _REFUSE)
    for number in calls.chmod + _NEWER_CHMOD:
        program += _return_if(number, _SKIP)
    program += [*_return_unless(calls.socket, _ALLOW), _instruction(_LOAD, _FIRST_ARGUMENT)]
    for family in socket_families:
        program += _return_if(family, _ALLOW)
    program.append(_instruction(_RETURN, _REFUSE))

    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    linux.prctl(linux.PR_SET_SECCOMP, _MODE_FILTER, header)


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _return_if(value: int, action: int, test: int = _IF_EQUAL) -> list[bytes]:
    return [_instruction(test, value, skip_if_false=1), _instruction(_RETURN, action)]


def _return_unless(value: int, action: int) -> list[bytes]:
    return [_instruction(_IF_EQUAL, value, skip_if_true=1), _instruction(_RETURN, action)]
