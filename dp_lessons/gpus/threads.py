"""Which threads are in the simulation. torch keeps its modes per thread."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import DeviceContext

from dp_lessons.gpus.dispatch_mode import DispatchMode
from dp_lessons.gpus.function_mode import FunctionMode
from dp_lessons.gpus.patches import Patches
from dp_lessons.gpus.state import thread

_function_mode, _dispatch_mode = FunctionMode(), DispatchMode()
_C: Any = torch._C


def set_modes(on: bool) -> None:
    """Add or remove our modes, beneath any that the thread's own code has entered."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    stack = [mode for mode in reversed(stack) if mode is not _function_mode]
    if on:  # torch insists that the default device stays at the very bottom
        stack.insert(int(bool(stack) and isinstance(stack[0], DeviceContext)), _function_mode)
    for mode in stack:
        _C._push_on_torch_function_stack(mode)

    stack = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    stack = [mode for mode in reversed(stack) if mode is not _dispatch_mode]
    for mode in [_dispatch_mode, *stack] if on else stack:
        _C._push_on_torch_dispatch_stack(mode)


def _in_simulation(worker: threading.Thread) -> Callable[[], None]:
    run, own = worker.run, vars(worker).get("run")

    def run_with_modes() -> None:
        if own is None:
            del worker.run  # the thread must not keep itself alive
        else:
            worker.run = own  # type: ignore[method-assign]
        thread.holds = 1
        _C._push_on_torch_function_stack(_function_mode)
        _C._push_on_torch_dispatch_stack(_dispatch_mode)
        try:
            run()
        finally:
            set_modes(False)  # or C++ would release them without the interpreter's lock

    return run_with_modes


def install(patches: Patches) -> None:
    """A thread started from inside the simulation is in it too, as replicas' threads must be."""
    original = threading.Thread.start

    def start(self: threading.Thread) -> None:
        if thread.holds and self.ident is None:
            self.run = _in_simulation(self)  # type: ignore[method-assign]
        original(self)

    patches.replace(threading.Thread, start=start)
