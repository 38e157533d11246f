"""A random number generator for each simulated GPU."""

import os
import random
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dp_lessons.gpus.machine import CPU, DEVICES, machines
from dp_lessons.gpus.tags import gpu_of

_HostGenerator = torch._C.Generator
_lock = threading.RLock()
_lent_to = CPU
_STATE = struct.Struct("<Qq")
_HOST_STATE_SIZE = len(_HostGenerator().get_state())
_STEP = 4  # by which a draw moves the offset

if hasattr(os, "register_at_fork"):  # never fork halfway through another thread's draw
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextmanager
def _unseen() -> Iterator[None]:
    native = torch._C
    with native.DisableTorchFunction(), native._DisableTorchDispatch(), native._DisableFuncTorch():
        yield


class _GeneratorType(type(_HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _HostGenerator)


class Generator(_HostGenerator, metaclass=_GeneratorType):
    """Stands in for `torch.Generator`, and also accepts a CUDA device.

    As on CUDA, the state is a seed and an offset. DTensor moves the offset to give each shard its
    own numbers.
    """

    _device: torch.device
    _seed = _HostGenerator().initial_seed()
    _offset = 0

    def __new__(cls, device: Any = "cpu") -> Any:
        named = torch.device(device)
        if named.type != "cuda" or not machines:
            return _HostGenerator(device)
        generator = _HostGenerator.__new__(cls)
        generator._device = named
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def manual_seed(self, seed: int) -> "Generator":
        self._seed, self._offset = _HostGenerator().manual_seed(seed).initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(_HostGenerator.seed(self))._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "Generator":
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        with _unseen():
            data = bytearray(_STATE.pack(self._seed, self._offset))
            return torch.frombuffer(data, dtype=torch.uint8).clone()

    def set_state(self, new_state: torch.Tensor) -> "Generator":
        with _unseen():
            if new_state.dtype != torch.uint8 or gpu_of(new_state) != CPU:
                raise TypeError("RNG state must be a torch.ByteTensor")
            data = bytes(new_state.tolist())
        if len(data) == _STATE.size:
            self._seed, self._offset = _STATE.unpack(data)
        elif len(data) == _HOST_STATE_SIZE:  # saved by a release whose GPUs had the CPU's state
            self._seed, self._offset = _STATE.unpack_from(data)[0], zlib.crc32(data) * _STEP
        else:
            raise RuntimeError("RNG state is wrong size")
        return self

    def clone_state(self) -> "Generator":
        return Generator(self._device).set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self._device,), (self._seed, self._offset)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._seed, self._offset = state[0], state[1] or 0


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

    Many take no generator argument, so the CPU's generator is seeded from the device's state for
    the call, under a lock that keeps replicas out of each other's sequence.
    """
    global _lent_to
    given = next((v for v in (*args, *kwargs.values()) if isinstance(v, _HostGenerator)), None)
    with _lock:
        if type(given) is Generator:
            return _draw_with(given, given, func, args, kwargs)
        if given is not None or index in (CPU, _lent_to) or index >= machines[-1].count:
            return func(*args, **kwargs)
        host, previous = torch.default_generator, _lent_to
        with _unseen():
            saved = host.get_state()
        try:
            _lent_to = index
            return _draw_with(machines[-1].generators[index], host, func, args, kwargs)
        finally:
            with _unseen():
                host.set_state(saved)
            _lent_to = previous


def _draw_with(state: Any, host: Any, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    mixed = (
        random.Random(f"{state._seed} {state._offset}").getrandbits(63)
        if state._offset
        else state._seed
    )
    with _unseen():
        before = _HostGenerator.get_state(_HostGenerator.manual_seed(host, mixed))
    try:
        return func(*args, **kwargs)
    finally:
        with _unseen():  # dropout in eval mode, for one, draws nothing
            if not torch.equal(before, _HostGenerator.get_state(host)):
                state._offset += _STEP
