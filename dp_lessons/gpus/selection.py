"""Choosing between real and simulated GPUs."""

import contextlib
import functools
import multiprocessing.spawn
import os
from collections.abc import Iterator
from typing import Any

import torch

from dp_lessons.gpus.machine import MAX_GPUS, machines
from dp_lessons.gpus.patcher import Patches
from dp_lessons.gpus.patches.threads import prepare_autograd
from dp_lessons.gpus.selftest import self_test
from dp_lessons.gpus.simulation import Simulation

_process_wide: Simulation | None = None


def is_simulated() -> bool:
    """Whether the GPUs that torch now reports are simulated."""
    return bool(machines)


def check_count(n: int) -> None:
    if isinstance(n, bool) or not isinstance(n, int):
        raise TypeError(f"The number of GPUs must be an integer, not {n!r}.")
    if not 1 <= n <= MAX_GPUS:
        raise ValueError(f"The number of GPUs must be from 1 to {MAX_GPUS}, not {n}.")


def wants_real(n: int) -> bool:
    """Whether `n` GPUs should be real ones, given the machine and DP_LESSONS_GPUS."""
    choice = os.environ.get("DP_LESSONS_GPUS", "").strip().lower() or "auto"
    if choice not in ("auto", "simulated", "real"):
        raise ValueError(f"DP_LESSONS_GPUS must be auto, simulated or real, not {choice!r}.")
    if choice == "simulated" or (choice == "auto" and machines):
        return False
    found = real_gpu_count()
    if choice == "real" and found < n:
        raise RuntimeError(
            f"DP_LESSONS_GPUS=real asks for {n} real GPU{'s' * (n > 1)}, but torch finds {found}. "
            "Unset it to use simulated ones."
        )
    return found >= n and not machines


_real_count = 0


def real_gpu_count() -> int:
    """The number of real CUDA devices, as last seen outside any simulation."""
    global _real_count
    if not machines:
        _real_count = torch.cuda.device_count()
    return _real_count


def _prepare(n: int) -> None:
    check_count(n)
    real_gpu_count()
    _test_once()


@functools.cache
def _test_once() -> None:
    self_test()


class _StartsSimulation:
    """Unpickling this, as a spawned process does first of all, simulates the parent's GPUs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return simulate_for_process, (machines[-1].count,)


def _pass_on_to_children(patches: Patches) -> None:
    original = multiprocessing.spawn.get_preparation_data
    patches.replace(
        multiprocessing.spawn,
        get_preparation_data=lambda name: {**original(name), "dp_lessons": _StartsSimulation()},
    )


def use_gpus(n: int = 2) -> None:
    """Give the whole process `n` GPUs: real ones if there are that many, else simulated.

    Prints one line that says which. Calling it again is harmless, and may change the number.
    """
    check_count(n)
    if wants_real(n):
        found = real_gpu_count()
        print(f"Using {found} real GPU{'s' * (found > 1)} ({torch.cuda.get_device_name(0)}).")
    else:
        simulate_for_process(n)
        print(f"Using {n} simulated GPU{'s' * (n > 1)}: real PyTorch, computed on the CPU.")


def simulate_for_process(n: int) -> None:
    """Simulate `n` GPUs from now on, beneath any `simulated_gpus` block that is open."""
    global _process_wide
    _prepare(n)
    previous, simulation = _process_wide, Simulation(n, _pass_on_to_children)
    try:
        simulation.start(outermost=True)
    except BaseException:
        simulation.stop()
        raise
    _process_wide = simulation
    if previous is not None:
        previous.stop()


@contextlib.contextmanager
def simulated_gpus(n: int = 2) -> Iterator[None]:
    """Simulate `n` GPUs inside the block, whatever the machine has. Blocks may nest.

    Afterwards torch is as it was. Outside any simulation, tensors made here are CPU tensors.
    """
    _prepare(n)
    simulation = Simulation(n, _pass_on_to_children)
    try:
        simulation.start()
        yield
    finally:
        simulation.stop()


@contextlib.contextmanager
def using_gpus(n: int) -> Iterator[None]:
    """Have exactly `n` GPUs inside the block: real ones if possible, else simulated."""
    check_count(n)
    if not wants_real(n):
        with simulated_gpus(n):
            yield
        return
    prepare_autograd()  # grading forks on real GPUs too
    patches = Patches()
    try:
        patches.replace(torch.cuda, device_count=lambda: n)
        yield
    finally:
        patches.undo()
