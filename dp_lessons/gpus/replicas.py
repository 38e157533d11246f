"""Sharing the CPU's cores between the threads that DataParallel starts, one for each GPU.

This changes only when those threads run, and every order it gives is one that CUDA allows.
"""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dp_lessons.gpus.state import machines

# Below this, in seconds, running side by side costs more in passing the GIL than it saves.
_BRIEF = 0.002
_SOFT_PAUSE = 1
_last_duration = 0.0


def _native(*names: str) -> list[Callable[[int], Any]]:
    """Those of these functions that torch's OpenMP and MKL libraries have."""
    library = ctypes.PyDLL(torch._C.__file__)
    return [getattr(library, name) for name in names if hasattr(library, name)]


# These act on the calling thread alone; torch's own `set_num_threads` reaches further.
_limiters = _native("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
_pausers = _native("omp_pause_resource_all")


def is_replica(worker: threading.Thread) -> bool:
    target = getattr(worker, "_target", None)
    return getattr(target, "__module__", None) == "torch.nn.parallel.parallel_apply"


def start(worker: threading.Thread, original: Callable[[threading.Thread], None]) -> None:
    """Start a replica's thread, expecting it to take as long as the last one did."""
    if _last_duration < _BRIEF:
        original(worker)
        worker.join(_BRIEF)
        return
    for pause in _pausers:  # the caller's idle OpenMP threads would spin on the replicas' cores
        pause(_SOFT_PAUSE)
    original(worker)


@contextlib.contextmanager
def running() -> Iterator[None]:
    """In a replica's thread. With a full team of threads each, replicas only get in the way."""
    global _last_duration
    if (cores := torch.get_num_threads()) > 1 and machines:
        for limit in _limiters:
            limit(max(1, cores // machines[-1].count))
    began = time.perf_counter()
    try:
        yield
    finally:
        _last_duration = time.perf_counter() - began
