"""`torch.cuda` and `torch.accelerator`.

Their Python functions stay as they are wherever the C++ binding underneath can be replaced, so
argument handling is torch's own and names imported before the simulation began keep working.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from dp_lessons.gpus.collectives.job import finish_open_calls
from dp_lessons.gpus.hardware import NOMINAL_MEMORY, uuid
from dp_lessons.gpus.machine import Machine, checked, machines, thread
from dp_lessons.gpus.ops import counting, random
from dp_lessons.gpus.patcher import Patches
from dp_lessons.gpus.simulator_errors import not_simulated

_CUDA = torch.device("cuda")


@dataclass(frozen=True)
class DeviceProperties:
    """Nominal figures."""

    name: str = "Simulated GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = NOMINAL_MEMORY
    multi_processor_count: int = 1
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    xcc_count: None = None
    clock_rate: int = 1_000_000
    memory_clock_rate: int = 1_000_000
    memory_bus_width: int = 256
    L2_cache_size: int = 4 * 2**20
    shared_memory_per_block: int = 48 * 2**10
    shared_memory_per_block_optin: int = 99 * 2**10
    shared_memory_per_multiprocessor: int = 100 * 2**10
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    gcnArchName: str = "Simulated GPU"
    uuid: str = ""
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0


def _properties(index: int) -> DeviceProperties:
    machine = machines[-1]
    gpu, memory = machine.visible[index], machine.hardware.memory or NOMINAL_MEMORY
    return DeviceProperties(total_memory=memory, uuid=uuid(gpu), pci_bus_id=gpu)


def _set_device(index: int) -> None:
    if index >= 0:
        machines[-1].initialise()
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
    machines[-1].initialise()


def _call_now(action: Callable[[], None], **kwargs: Any) -> None:
    """Seeding is put off until CUDA is initialised, and must not itself initialise it."""
    machine = machines[-1]
    before = machine.used_by
    if machine.device_count():
        action()
    machine.used_by = before


def _synchronize(index: int) -> None:
    checked(index)
    finish_open_calls()


def switch_to(machine: Machine) -> None:
    """Point torch's own caches at the machine that is now innermost."""
    machine.generators = machine.generators or random.default_generators(machine.hardware.gpus)
    torch.cuda._cached_device_count = machine.count
    torch.cuda.default_generators = machine.generators[: machine.count]  # type: ignore[assignment]
    if machine.hardware.memory:
        counting.ledger()


def install(patches: Patches) -> None:
    def count(ask: Callable[[], int] = torch.cuda.device_count) -> int:
        return machines[-1].device_count() if machines else ask()

    for module in (torch.cuda, torch.cuda.random):
        patches.replace(module, _lazy_init=_lazy_init, _lazy_call=_call_now, device_count=count)
    patches.replace(torch.cuda.memory, _lazy_init=_lazy_init)
    patches.replace(
        torch.cuda,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        is_initialized=lambda: bool(machines) and machines[-1].used_by is not None,
        _cached_device_count=None,
        default_generators=(),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
    )
    patches.add(torch.cuda, _get_device_properties=_properties)
    patches.add(torch._C, _CudaDeviceProperties=DeviceProperties)
    patches.add(
        torch._C,
        _cuda_getDeviceCount=count,
        _cuda_getDevice=lambda: thread.device,
        _cuda_setDevice=_set_device,
        _cuda_synchronize=finish_open_calls,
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
        _accelerator_synchronizeDevice=_synchronize,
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
            module, is_available=lambda ask=module.is_available: count() > 0 if machines else ask()
        )
    patches.replace(torch, Generator=random.Generator)
    patches.replace(torch.backends.cudnn, is_acceptable=lambda tensor: False)
