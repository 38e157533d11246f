"""Which threads are in the simulation. torch keeps its modes per thread."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import DeviceContext

from dp_lessons.gpus.machine import thread
from dp_lessons.gpus.ops.function_mode import FunctionMode
from dp_lessons.gpus.patcher import Patches
from dp_lessons.gpus.patches import replicas

_mode = FunctionMode()
_C: Any = torch._C


def set_mode(on: bool) -> None:
    """Add or remove our function mode, beneath any that the thread's own code has entered."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    stack = [mode for mode in reversed(stack) if mode is not _mode]
    if on:  # torch insists that the default device stays at the very bottom
        stack.insert(int(bool(stack) and isinstance(stack[0], DeviceContext)), _mode)
    for mode in stack:
        _C._push_on_torch_function_stack(mode)
    thread.mode = _mode if on else None


def prepare_autograd() -> None:
    """After a fork, torch rebuilds its autograd engine at first use, without a lock. If two
    replicas get there at once the process crashes, so make that use before they start."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.is_checkpoint_valid()


def _in_simulation(worker: threading.Thread) -> Callable[[], None]:
    run, own = worker.run, vars(worker).get("run")

    def run_with_mode() -> None:
        if own is None:
            del worker.run  # the thread must not keep itself alive
        else:
            worker.run = own  # type: ignore[method-assign]
        thread.holds, thread.mode = 1, _mode
        _C._push_on_torch_function_stack(_mode)
        try:
            run()
        finally:
            _C._pop_torch_function_stack()  # or C++ would free it after Python has left the thread

    return run_with_mode


def install(patches: Patches) -> None:
    """A thread started from inside the simulation is in it too, as replicas' threads must be."""
    original = threading.Thread.start

    def start(self: threading.Thread) -> None:
        if thread.holds and self.ident is None:
            prepare_autograd()
            self.run = _in_simulation(self)  # type: ignore[method-assign]
            return replicas.start(self, original)
        return original(self)

    patches.replace(threading.Thread, start=start)
