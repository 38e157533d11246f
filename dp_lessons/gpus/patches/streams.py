"""Streams and events. Simulated work is finished when its call returns, so nothing ever waits."""

import functools
import itertools
import threading
import time
from typing import Any

import torch

from dp_lessons.gpus.hardware import MAX_GPUS
from dp_lessons.gpus.machine import CPU, DEVICES, checked, gpu_named, thread
from dp_lessons.gpus.patcher import Patches
from dp_lessons.gpus.simulator_errors import not_simulated, warn_once

_HostStream: Any = torch.Stream
_HostEvent: Any = torch.Event
_CUDA = int(torch._C._autograd.DeviceType.CUDA.value)
_stream_ids = itertools.count(1)


class _Entered(threading.local):
    """For each open `with stream:` block, the device and stream to go back to."""

    def __init__(self) -> None:
        self.outer: list[tuple[int, int]] = []


_entered = _Entered()


class _Finished:
    def query(self) -> bool:
        return True

    def synchronize(self, *args: Any, **kwargs: Any) -> None:
        pass

    wait = wait_event = wait_stream = synchronize


class Stream(_Finished, _HostStream):
    """Stands in for `torch.cuda.Stream` and `torch.Stream`."""

    device: Any = None
    device_index = stream_id = cuda_stream = priority = 0
    device_type = _CUDA

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Any:
        device = identity.get("device_index", device)
        index = gpu_named("cuda" if device is None else device)
        if index == CPU:
            return _HostStream(device)
        stream = _HostStream.__new__(cls, "cpu")
        stream.device, stream.device_index, stream.priority = DEVICES[index], index, priority
        stream.stream_id = identity["stream_id"] if identity else next(_stream_ids)
        stream.cuda_stream = stream.stream_id
        return stream

    def __enter__(self) -> "Stream":
        _entered.outer.append((thread.device, thread.streams.get(self.device_index, 0)))
        set_stream(self.stream_id, self.device_index)
        return self

    def __exit__(self, *exc_info: object) -> None:
        thread.device, thread.streams[self.device_index] = _entered.outer.pop()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and hash(self) == hash(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return self.stream_id * MAX_GPUS + self.device_index

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def is_capturing(self) -> bool:
        return False

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


class Event(_Finished, _HostEvent):
    """Stands in for `torch.cuda.Event` and `torch.Event`."""

    device: Any = None
    _is_timed = False
    _recorded_at: float | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        event = _HostEvent.__new__(cls, "cpu")
        event._is_timed = kwargs.get("enable_timing", args[:1] == (True,))
        return event

    def record(self, stream: Stream | None = None) -> None:
        self.device = DEVICES[thread.device] if stream is None else stream.device
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        warn_once(
            "time", "These GPUs are simulated: this time is the CPU's, and says nothing of GPUs."
        )
        return (end_event._recorded_at - self._recorded_at) * 1000

    def ipc_handle(self) -> Any:
        raise not_simulated("Sharing an event with another process")


def set_stream(stream_id: int, device_index: int, device_type: int = _CUDA) -> None:
    thread.device = device_index
    thread.streams[device_index] = stream_id


def _current(index: int) -> tuple[int, int, int]:
    return thread.streams.get(checked(index), 0), index, _CUDA


@functools.lru_cache(maxsize=64)
def _stream(stream_id: int, index: int, device_type: int) -> Stream:
    return Stream(index, stream_id=stream_id)


def install(patches: Patches) -> None:
    for module in (torch, torch.cuda):
        patches.replace(module, Stream=Stream, Event=Event)
    patches.add(
        torch._C,
        _cuda_getCurrentStream=_current,
        _cuda_getCurrentRawStream=lambda index: _current(index)[0],
        _cuda_getDefaultStream=lambda index: (0, checked(index), _CUDA),
        _cuda_setStream=set_stream,
    )
    patches.replace(
        torch._C,
        _accelerator_getStream=lambda index: _stream(*_current(index)),
        _accelerator_setStream=lambda stream: set_stream(stream.stream_id, stream.device_index),
    )
    # Scatter's cache of copy streams, which it would size once, for the first machine it met.
    patches.replace(torch.nn.parallel._functions, _streams=[None] * MAX_GPUS)
