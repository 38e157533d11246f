"""`torch.cuda`'s questions about memory, answered from the ledger."""

from dataclasses import asdict
from typing import Any

import torch

from dp_lessons.gpus.machine import checked
from dp_lessons.gpus.memory_ledger import POOLS, Account, Tally
from dp_lessons.gpus.ops.counting import ledger
from dp_lessons.gpus.patcher import Patches
from dp_lessons.gpus.simulator_errors import warn_of_figure

# Nothing is cached, so what is reserved is what is allocated, and each block is a segment.
_SAME_AS = {
    **dict.fromkeys(("allocated_bytes", "active_bytes", "reserved_bytes"), "allocated_bytes"),
    **dict.fromkeys(("allocation", "active", "segment"), "allocation"),
    "requested_bytes": "requested_bytes",
}
_NEVER = ("num_alloc_retries", "num_sync_all_streams", "num_device_alloc", "num_device_free")


def _account(device: Any, peak: bool = False, live: bool = False) -> Account:
    """`peak` and `live` say which figures are about to be read."""
    book = ledger()
    account = book.accounts[checked(torch.cuda._utils._get_device_index(device, optional=True))]
    if not book.has_warned and (
        (peak and account.peak_is_partial) or (live and book.live_is_partial)
    ):
        book.has_warned = True
        warn_of_figure(
            "Simulated GPUs count memory from the first question about it, so this figure misses "
            "earlier work. Call torch.cuda.reset_peak_memory_stats() before the work, or give a "
            "limit, as in use_gpus(2, memory='16GiB') or `dp-lessons run --memory 16GiB`."
        )
    return account


def _stats(index: int) -> dict[str, Any]:
    account, none = _account(index, peak=True, live=True), asdict(Tally())
    stats: dict[str, Any] = {
        name: {pool: asdict(account.tallies[measure, pool]) for pool in POOLS}
        for name, measure in _SAME_AS.items()
    }
    for name in ("inactive_split", "inactive_split_bytes"):
        stats[name] = dict.fromkeys(POOLS, none)
    stats |= dict.fromkeys(("oversize_allocations", "oversize_segments"), none)
    return stats | dict.fromkeys(_NEVER, 0) | {"num_ooms": account.refusals, "max_split_size": -1}


def memory_allocated(device: Any = None) -> int:
    return _account(device, live=True).bytes.current


def mem_get_info(device: Any = None) -> tuple[int, int]:
    account = _account(device, live=True)
    return max(account.capacity - account.bytes.current, 0), account.capacity


def _reset_peaks(index: int) -> None:
    account = _account(index)
    account.peak_is_partial = False
    for tally in account.tallies.values():
        tally.peak = tally.current


def _reset_totals(index: int) -> None:
    account = _account(index)
    account.refusals = 0
    for tally in account.tallies.values():
        tally.allocated = tally.freed = 0


def _set_fraction(fraction: float, index: int) -> None:
    account = _account(index)
    account.fraction, account.is_limited = fraction, True


def _do_nothing(*args: Any) -> None:
    pass


def install(patches: Patches) -> None:
    for module in (torch.cuda, torch.cuda.memory, torch.accelerator):
        patches.replace(module, memory_allocated=memory_allocated, memory_reserved=memory_allocated)
    for module in (torch.cuda, torch.cuda.memory):
        patches.replace(module, mem_get_info=mem_get_info)
    patches.replace(torch.cuda, device_memory_used=memory_allocated)
    idle = (
        "emptyCache",
        "ipc_collect",
        "resetPeakHostMemoryStats",
        "resetAccumulatedHostMemoryStats",
    )
    patches.add(torch._C, **{f"_cuda_{name}": _do_nothing for name in idle})
    patches.add(
        torch._C,
        _cuda_memoryStats=_stats,
        _cuda_resetPeakMemoryStats=_reset_peaks,
        _cuda_resetAccumulatedMemoryStats=_reset_totals,
        _cuda_setMemoryFraction=_set_fraction,
        _cuda_getMemoryFraction=lambda index: _account(index).fraction,
        _cuda_getAllocatorBackend=lambda: "native",
        _accelerator_getDeviceStats=_stats,
        _accelerator_getMemoryInfo=mem_get_info,
        _accelerator_resetPeakStats=_reset_peaks,
        _accelerator_resetAccumulatedStats=_reset_totals,
        _accelerator_isAllocatorInitialized=lambda: True,
        _accelerator_emptyCache=_do_nothing,
        _accelerator_emptyHostCache=_do_nothing,
    )
