"""A system-call filter for what Landlock leaves open: sockets, and files' modes and sizes."""

import ctypes
import errno
import os
import platform
import struct
from collections.abc import Sequence
from typing import NamedTuple

from autograder.sandbox.linux import calls


class _Calls(NamedTuple):
    architecture: int
    socket: int
    chmod: tuple[int, ...]
    metadata: tuple[int, ...]  # the chown, utime and xattr families, and truncate
    opens: dict[int, int]  # open and openat, each with the position of its flags


_IO_URING_SETUP = 425  # a ring can open sockets without calling socket()
_OPENAT2 = 437  # its flags lie in memory, where a filter cannot look
_NEWER_CHMOD, _NEWER_METADATA = (452,), (463, 466, 469)
_FIRST_X32_CALL = 0x40000000
_CALLS = {
    "x86_64": _Calls(
        0xC000003E,
        41,
        (90, 91, 268),
        (76, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 280),
        {2: 1, 257: 2},
    ),
    "aarch64": _Calls(0xC00000B7, 198, (52, 53), (5, 6, 7, 14, 15, 16, 45, 54, 55, 88), {56: 2}),
}

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW = 0x7FFF0000
_SKIP = 0x00050000  # report success and do nothing, so that shutil.copy still works
_REFUSE = _SKIP | errno.EACCES
_MODE_FILTER = 2


def restrict(socket_families: Sequence[int]) -> None:
    """Allow only sockets of the given families, and no change to a file's metadata."""
    numbers = _CALLS.get(platform.machine())
    if numbers is None:
        raise OSError(f"no system-call filter for {platform.machine()}")
    program = [
        _instruction(_LOAD, _ARCHITECTURE),
        *_return_unless(numbers.architecture, _REFUSE),
        _instruction(_LOAD, _NUMBER),
        *_return_if(_FIRST_X32_CALL, _REFUSE, test=_IF_AT_LEAST),
    ]
    for number in (_IO_URING_SETUP, *numbers.metadata, *_NEWER_METADATA):
        program += _return_if(number, _REFUSE)
    for number in numbers.chmod + _NEWER_CHMOD:
        program += _return_if(number, _SKIP)
    program += _return_if(_OPENAT2, _SKIP | errno.ENOSYS)
    for number, position in numbers.opens.items():
        refusal = _refuse_truncating_reads(position)
        program += [_instruction(_IF_EQUAL, number, skip_if_false=len(refusal)), *refusal]
    program += [*_return_unless(numbers.socket, _ALLOW), _instruction(_LOAD, _FIRST_ARGUMENT)]
    for family in socket_families:
        program += _return_if(family, _ALLOW)
    program.append(_instruction(_RETURN, _REFUSE))

    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    calls.prctl(calls.PR_SET_SECCOMP, _MODE_FILTER, header)


def _refuse_truncating_reads(position: int) -> list[bytes]:
    """Old Landlock lets O_TRUNC empty any file that is not opened for writing."""
    return [
        _instruction(_LOAD, _FIRST_ARGUMENT + 8 * position),
        _instruction(_AND, os.O_TRUNC | os.O_ACCMODE),
        *_return_if(os.O_TRUNC | os.O_RDONLY, _REFUSE),
        *_return_if(os.O_TRUNC | os.O_ACCMODE, _REFUSE),
        _instruction(_RETURN, _ALLOW),
    ]


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _return_if(value: int, action: int, test: int = _IF_EQUAL) -> list[bytes]:
    return [_instruction(test, value, skip_if_false=1), _instruction(_RETURN, action)]


def _return_unless(value: int, action: int) -> list[bytes]:
    return [_instruction(_IF_EQUAL, value, skip_if_true=1), _instruction(_RETURN, action)]
