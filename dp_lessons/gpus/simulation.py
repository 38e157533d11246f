"""Starting and ending a simulated machine."""

import threading
from collections.abc import Callable
from typing import Any

from dp_lessons.gpus.children.environment import inherited, pass_on
from dp_lessons.gpus.hardware import Hardware
from dp_lessons.gpus.machine import Machine, machines, thread
from dp_lessons.gpus.ops import autograd, hooks
from dp_lessons.gpus.patcher import Patches
from dp_lessons.gpus.patches import (
    comm,
    compilers,
    cuda_api,
    grouping,
    legacy_types,
    memory_api,
    nccl,
    real_only,
    shortcuts,
    storage,
    streams,
    threads,
    warning_sites,
)

_PARTS: tuple[Any, ...] = (
    cuda_api,
    legacy_types,
    memory_api,
    real_only,
    streams,
    storage,
    shortcuts,
    comm,
    autograd,
    hooks,
    grouping,
)
_PARTS += (compilers, nccl, threads, warning_sites)
_patches = Patches()
_lock = threading.RLock()


class Simulation:
    """One machine, entered by one thread. `stop` undoes however much of `start` was done."""

    def __init__(self, hardware: Hardware, *installers: Callable[[Patches], None]) -> None:
        self.machine = Machine(hardware)
        self._installers = [*(part.install for part in _PARTS), *installers]
        self._inherited = None if machines else inherited()
        self._outer = thread.device, thread.streams
        self._holder: int | None = None  # the thread that this keeps in the simulation

    def start(self, outermost: bool = False) -> None:
        with _lock:
            machines.insert(0 if outermost else len(machines), self.machine)
            if not _patches:
                for install in self._installers:
                    install(_patches)
            self._holder, thread.holds = threading.get_ident(), thread.holds + 1
            threads.set_mode(True)
            if machines[-1] is self.machine:
                thread.device, thread.streams = 0, {}
            cuda_api.switch_to(machines[-1])
            pass_on(machines[-1].hardware)

    def stop(self) -> None:
        try:
            self._undo()
        except KeyboardInterrupt:
            self.stop()  # every step can be repeated, and torch must not be left half patched
            raise

    def _undo(self) -> None:
        with _lock:
            if self._holder == threading.get_ident():
                self._holder, thread.holds = None, thread.holds - 1
            if not thread.holds:
                threads.set_mode(False)
            if machines[-1:] == [self.machine]:
                thread.device, thread.streams = self._outer
            if self.machine in machines:
                machines.remove(self.machine)
            pass_on(machines[-1].hardware if machines else self._inherited)
            if machines:
                cuda_api.switch_to(machines[-1])
            else:
                _patches.undo()
