"""The simulated machine, each thread's view of it, and how a device argument is read."""

import os
import threading
from typing import Any

import torch

from dp_lessons.gpus.hardware import MAX_GPUS, Hardware
from dp_lessons.gpus.memory_ledger import MemoryLedger

CPU = -1
DEVICES = tuple(torch.device("cuda", index) for index in range(MAX_GPUS))


class Machine:
    """Some GPUs, with what belongs to them rather than to a thread."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.visible = hardware.visible()  # which of them are cuda:0, cuda:1 and so on
        self.count = len(self.visible)
        self.generators: tuple[torch.Generator, ...] = ()
        self.used_by: int | None = None  # the process that initialised CUDA
        self.has_worked = False  # whether a tensor has been put on a GPU
        self.has_wrappers = False  # whether a tensor subclass such as DTensor has been on one
        self.ledger: MemoryLedger | None = None  # until somebody asks about memory

    def device_count(self) -> int:
        """Until CUDA is initialised, this follows CUDA_VISIBLE_DEVICES."""
        if self.used_by is None:
            self.visible = self.hardware.visible()
            self.count = torch.cuda._cached_device_count = len(self.visible)
            torch.cuda.default_generators = self.generators[: self.count]  # type: ignore[assignment]
        return self.count

    def initialise(self) -> None:
        if self.used_by is None:
            if not self.device_count():
                raise RuntimeError("No CUDA GPUs are available")
            self.used_by = os.getpid()


class _ThreadState(threading.local):
    device = 0  # torch.cuda.current_device()
    holds = 0  # how many open contexts keep this thread in the simulation
    mode: Any = None  # the function mode, while this thread has it
    sharing = False  # storages are being handed to another process as what they are
    overlap = False  # whether the replicas that it starts overlap
    replicas: Any = None  # the schedule of those that it is starting
    spread = 0  # how many numbers it has scattered and broadcast since its last replicas ran
    working_on = CPU  # the device of the operator that is running
    allocating_on: int | None = None  # where kernels allocate; None is where their operands are
    last_allocated_on = CPU
    collective_on: int | None = None  # the device of the collectives that C++ is making for it

    def __init__(self) -> None:
        self.streams: dict[int, Any] = {}


machines: list[Machine] = []  # innermost last; empty when nothing is simulated
thread = _ThreadState()


def mode_is_on() -> bool:
    """False inside an operator, where Python code sees every tensor on the CPU."""
    depths = range(torch._C._len_torch_function_stack())
    return thread.mode in map(torch._C._get_function_stack_at, depths)


def device_name(index: int) -> str:
    return "cpu" if index < 0 else f"cuda:{index}"


def checked(index: int) -> int:
    """Return the index if the machine has such a GPU, and raise as CUDA does if not."""
    if not 0 <= index < machines[-1].count:
        raise torch.AcceleratorError(
            "CUDA error: invalid device ordinal\n"
            "GPU device may be out of range, do you have enough GPUs?"
        )
    return index


def _use(machine: Machine) -> None:
    machine.initialise()
    machine.has_worked = True
    if torch.utils.data.get_worker_info() and machine.used_by != os.getpid():
        raise RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
            "you must use the 'spawn' start method"
        )


def gpu_named(device: Any) -> int:
    """The GPU that a `device` argument means, or CPU if it means anything else."""
    if not isinstance(device, torch.device):
        if not isinstance(device, str) and hasattr(device, "__index__"):
            if device < 0:
                raise RuntimeError("Device index must not be negative")
            machines[-1].initialise()
            device = DEVICES[checked(int(device))]
        else:
            device = torch.device(device)
    if device.type != "cuda":
        return CPU
    _use(machines[-1])
    return checked(thread.device if device.index is None else device.index)
