"""A random number generator for each simulated GPU."""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from dp_lessons.gpus.machine import CPU, DEVICES, gpu_named, machines

_HostGenerator = torch._C.Generator
_lock = threading.RLock()
_lent_to = CPU

if hasattr(os, "register_at_fork"):  # never fork halfway through another thread's draw
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class _GeneratorType(type(_HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _HostGenerator)


class Generator(_HostGenerator, metaclass=_GeneratorType):
    """Stands in for `torch.Generator`, and also accepts a CUDA device."""

    _device: torch.device

    def __new__(cls, device: Any = "cpu") -> Any:
        index = gpu_named(device) if machines else CPU
        if index == CPU:
            return _HostGenerator(device)
        generator = _HostGenerator.__new__(cls)
        generator._device = DEVICES[index] if isinstance(device, int) else torch.device(device)
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def clone_state(self) -> "Generator":
        return Generator(self._device).set_state(self.get_state())  # type: ignore[return-value]

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self._device,), (self.initial_seed(), None, self.get_state())


def default_generators(count: int) -> tuple[torch.Generator, ...]:
    """New generators, as `torch.manual_seed` would have left them had the GPUs been there."""
    seed = torch.initial_seed()
    return tuple(Generator(device).manual_seed(seed) for device in DEVICES[:count])


def check_generator(generator: torch.Generator, index: int) -> None:
    wanted = "cpu" if index == CPU else "cuda"
    if generator.device.type != wanted:
        raise RuntimeError(
            f"Expected a '{wanted}' device type for generator but found '{generator.device.type}'"
        )


def draw(index: int, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a random operator so that it draws from one device's generator.

    Many take no generator argument, so the CPU's generator is lent the device's state, under a
    lock that keeps replicas out of each other's sequence.
    """
    global _lent_to
    if kwargs.get("generator") is not None:
        return func(*args, **kwargs)
    with _lock:
        if index in (CPU, _lent_to) or index >= machines[-1].count:
            return func(*args, **kwargs)
        host, device = torch.default_generator, machines[-1].generators[index]
        with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
            saved, borrowed = host.get_state(), device.get_state()
        previous = _lent_to
        try:
            _lent_to = index
            host.set_state(borrowed)
            return func(*args, **kwargs)
        finally:
            with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
                device.set_state(host.get_state())
            host.set_state(saved)
            _lent_to = previous
