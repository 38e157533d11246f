"""Each simulated GPU's live and peak bytes, and its limit."""

import threading
from dataclasses import dataclass
from typing import Any

import torch

from dp_lessons.render.wording import amount

ROUNDING = 512  # CUDA's allocator gives every tensor a multiple of this many bytes
BLOCK = "_simulated_block"  # an attribute of storages
_SMALL = 2**20  # up to this size, a block counts in the allocator's small pool
POOLS = ("all", "small_pool", "large_pool")
MEASURES = ("allocated_bytes", "requested_bytes", "allocation")

_real_device: Any = vars(torch._C.StorageBase)["device"].__get__


@dataclass
class Tally:
    """The four figures that CUDA's allocator keeps of everything."""

    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, change: int) -> None:
        self.current += change
        self.peak = max(self.peak, self.current)
        self.allocated += max(change, 0)
        self.freed += max(-change, 0)


class Account:
    """One GPU."""

    def __init__(self, capacity: int, is_limited: bool) -> None:
        self.capacity, self.is_limited = capacity, is_limited
        self.fraction = 1.0
        self.refusals = 0
        self.tallies = {(measure, pool): Tally() for measure in MEASURES for pool in POOLS}
        self.bytes = self.tallies["allocated_bytes", "all"]
        self.peak_is_partial = False  # work was done before counting began

    def add(self, size: int, sign: int) -> None:
        pool = "small_pool" if size <= _SMALL else "large_pool"
        for measure, part in zip(MEASURES, (_rounded(size), size, 1), strict=True):
            self.tallies[measure, "all"].add(sign * part)
            self.tallies[measure, pool].add(sign * part)


class Block:
    """A storage's entry. It is kept on the storage, and strikes itself out when that is freed."""

    __slots__ = ("index", "ledger", "size")

    def __init__(self, ledger: "MemoryLedger", index: int, size: int) -> None:
        self.ledger, self.index, self.size = ledger, index, size

    def __del__(self) -> None:
        with self.ledger.lock:
            self.ledger.accounts[self.index].add(self.size, -1)


class MemoryLedger:
    def __init__(self, gpus: int, capacity: int, is_limited: bool) -> None:
        self.accounts = [Account(capacity, is_limited) for _ in range(gpus)]
        self.lock = threading.RLock()
        self.live_is_partial = False  # a graph was alive when counting began
        self.has_warned = False

    def enter(self, storage: Any, index: int) -> None:
        """Count a storage on a GPU, or on none if `index` is negative, at its present size."""
        if type(storage) is not torch.UntypedStorage:
            return
        size, old = storage.nbytes(), getattr(storage, BLOCK, None)
        if old is not None:
            if (old.ledger, old.index, old.size) == (self, index, size):
                return
            del old
            delattr(storage, BLOCK)
        if size and 0 <= index < len(self.accounts) and _real_device(storage).type == "cpu":
            with self.lock:
                self.require_room(index, size)
                self.accounts[index].add(size, 1)
                setattr(storage, BLOCK, Block(self, index, size))

    def require_room(self, index: int, size: int) -> None:
        account = self.accounts[index]
        used, allowed = account.bytes.current, int(account.capacity * account.fraction)
        if not account.is_limited or used + _rounded(size) <= allowed:
            return
        account.refusals += 1
        share = f"{amount(allowed)} allowed; " if account.fraction < 1 else ""
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {amount(_rounded(size))}. GPU {index} has a "
            f"total capacity of {amount(account.capacity)} of which "
            f"{amount(max(account.capacity - used, 0))} is free. {share}Of the allocated memory "
            f"{amount(used)} is allocated by PyTorch, and 0 bytes is reserved by PyTorch but "
            "unallocated."
        )


def _rounded(size: int) -> int:
    return -(-size // ROUNDING) * ROUNDING
