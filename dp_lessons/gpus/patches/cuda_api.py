"""`torch.cuda` and `torch.accelerator`.

Their Python functions stay as they are wherever the C++ binding underneath can be replaced, so
argument handling is torch's own and names imported before the simulation began keep working.
"""

import functools
import gc
import sys
from dataclasses import dataclass
from typing import Any

import torch

from dp_lessons.gpus.errors import not_simulated
from dp_lessons.gpus.machine import Machine, checked, machines, thread
from dp_lessons.gpus.ops import random
from dp_lessons.gpus.patcher import Patches
from dp_lessons.gpus.tags import TAG

_BLOCK = 512  # CUDA's allocator rounds every tensor up to a multiple of this many bytes
_CUDA = torch.device("cuda")


@dataclass(frozen=True)
class DeviceProperties:
    """Nominal figures, the same for every simulated GPU."""

    name: str = "Simulated GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = 16 * 2**30
    multi_processor_count: int = 1
    max_threads_per_multi_processor: int = 2048
    warp_size: int = 32
    memory_clock_rate: int = 1_000_000
    memory_bus_width: int = 256
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    gcnArchName: str = "Simulated GPU"


def _set_device(index: int) -> None:
    if index >= 0:
        thread.device = checked(index)


def _exchange_device(index: int) -> int:
    previous = thread.device
    _set_device(index)
    return previous if index >= 0 else -1


def _lazy_init() -> None:
    # C++ calls this just before it uses a real GPU: some call has got past the modes.
    if "_lazy_init" not in sys._getframe(1).f_code.co_names:
        raise not_simulated(
            "This use of CUDA",
            "It comes from compiled code, or from a thread that is older than the simulation.",
        )


def memory_allocated(device: Any = None) -> int:
    """The bytes held by the live tensors on a GPU."""
    index = torch.cuda._utils._get_device_index(device, optional=True)
    return sum(
        -(-storage.nbytes() // _BLOCK) * _BLOCK
        for storage in gc.get_objects()
        if type(storage) is torch.UntypedStorage and getattr(storage, TAG, None) == index
    )


def _do_nothing(*args: Any) -> None:
    pass


class _LegacyTensorType(type):
    """`torch.cuda.FloatTensor` and its kind."""

    host: Any

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            return args[0].to(device or "cuda", cls.host.dtype)
        return cls.host(*args).cuda(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.host) and instance.is_cuda


def _legacy_type(name: str) -> type:
    host = getattr(torch, name)
    members = {"host": host, "dtype": host.dtype, "layout": host.layout, "is_sparse": False}
    return _LegacyTensorType(name, (), {**members, "is_cuda": True, "__module__": "torch.cuda"})


_KINDS = ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double")
_LEGACY_TYPES = {f"{kind}Tensor": _legacy_type(f"{kind}Tensor") for kind in _KINDS}


def switch_to(machine: Machine) -> None:
    """Point torch's own caches at the machine that is now innermost."""
    machine.generators = machine.generators or random.default_generators(machine.count)
    torch.cuda._cached_device_count = machine.count
    torch.cuda.default_generators = machine.generators  # type: ignore[assignment]


def _install_devices(patches: Patches) -> None:
    patches.replace(
        torch.cuda,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        _lazy_init=_lazy_init,
        _cached_device_count=None,
        default_generators=(),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        **_LEGACY_TYPES,
    )
    patches.add(torch.cuda, _get_device_properties=lambda index: DeviceProperties())
    patches.add(
        torch._C,
        _cuda_getDeviceCount=lambda: machines[-1].count,
        _cuda_getDevice=lambda: thread.device,
        _cuda_setDevice=_set_device,
        _cuda_synchronize=_do_nothing,
        _cuda_canDeviceAccessPeer=lambda index, peer: index != peer,
        _cuda_getArchFlags=lambda: "sm_80",
    )
    patches.replace(torch.cuda.graphs, _cuda_isCurrentStreamCapturing=lambda: False)
    patches.replace(
        torch._C,
        _accelerator_getAccelerator=lambda: _CUDA,
        _accelerator_getDeviceIndex=lambda: thread.device,
        _accelerator_setDeviceIndex=_set_device,
        _accelerator_exchangeDevice=_exchange_device,
        _accelerator_maybeExchangeDevice=_exchange_device,
        _accelerator_synchronizeDevice=lambda index: _do_nothing(checked(index)),
        _get_accelerator=lambda check=False: _CUDA,
    )
    patches.add(
        torch._C, _accelerator_getDefaultGenerator=lambda i: machines[-1].generators[checked(i)]
    )
    # Its answer is cached, and must neither come in from before nor outlast the simulation.
    patches.replace(torch, get_device_module=functools.cache(torch.get_device_module.__wrapped__))
    # DataParallel asks many times in each call, and torch's answer takes a long way round.
    for module in (torch.cuda, torch.accelerator):
        patches.replace(
            module, is_available=lambda ask=module.is_available: bool(machines) or ask()
        )
    patches.replace(torch, Generator=random.Generator)
    patches.replace(torch.backends.cudnn, is_acceptable=lambda tensor: False)


def _install_memory(patches: Patches) -> None:
    for module in (torch.cuda, torch.cuda.memory, torch.accelerator):
        patches.replace(module, memory_allocated=memory_allocated)
    patches.add(
        torch._C,
        _cuda_emptyCache=_do_nothing,
        _cuda_ipc_collect=_do_nothing,
        _cuda_resetPeakMemoryStats=_do_nothing,
        _cuda_resetAccumulatedMemoryStats=_do_nothing,
        _accelerator_isAllocatorInitialized=lambda: True,
        _accelerator_emptyCache=_do_nothing,
        _accelerator_resetPeakStats=_do_nothing,
        _accelerator_resetAccumulatedStats=_do_nothing,
    )


def install(patches: Patches) -> None:
    _install_devices(patches)
    _install_memory(patches)
    for name in ("range_push", "range_pop", "mark"):  # profiler markers, which need no effect
        patches.replace(torch.cuda.nvtx, **{name: lambda *args: 0})
