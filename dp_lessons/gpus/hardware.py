"""What a simulated computer has in it. This is all that a child process needs to be told."""

import os
import re
from dataclasses import dataclass

MAX_GPUS = 8
MASK = "CUDA_VISIBLE_DEVICES"
NOMINAL_MEMORY = 16 * 2**30
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True)
class Hardware:
    gpus: int
    memory: int | None = None  # each GPU's limit, in bytes
    # The mask as it was when these GPUs were asked for. It speaks of real ones, not of these.
    ignored_mask: str | None = None

    def visible(self) -> tuple[int, ...]:
        """The GPUs that the mask leaves. CUDA reads it up to the first entry that it cannot use."""
        mask = os.environ.get(MASK)
        if mask is None or mask == self.ignored_mask:
            return tuple(range(self.gpus))
        names = {name: i for i in range(self.gpus) for name in (str(i), f"GPU-{uuid(i)}")}
        found: list[int] = []
        for entry in map(str.strip, mask.split(",")):
            if entry not in names:
                break
            if names[entry] in found:
                return ()
            found.append(names[entry])
        return tuple(found)


def uuid(gpu: int) -> str:
    return f"00000000-0000-0000-0000-{gpu:012}"


def check_count(n: int) -> None:
    if isinstance(n, bool) or not isinstance(n, int):
        raise TypeError(f"The number of GPUs must be an integer, not {n!r}.")
    if not 1 <= n <= MAX_GPUS:
        raise ValueError(f"The number of GPUs must be from 1 to {MAX_GPUS}, not {n}.")


def in_bytes(memory: int | str | None) -> int | None:
    if memory is None:
        return None
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", str(memory).lower())
    size = int(float(match[1]) * _UNITS.get(match[2], 0)) if match else 0
    if size <= 0:
        raise ValueError(
            f'memory must be a number of bytes or a size like "64MiB", not {memory!r}.'
        )
    return size


def asked_for(n: int, memory: int | str | None = None) -> Hardware:
    check_count(n)
    return Hardware(n, in_bytes(memory), os.environ.get(MASK))
