"""Sees, through torch's module hooks, which modules ran in DataParallel's worker threads."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from dp_lessons.introspect.values import tensors_in
from dp_lessons.tracing import Trace, trace


@dataclass(frozen=True)
class ReplicaForward:
    """One finished `forward` of one module in a replica."""

    module: nn.Module
    gpu: int
    thread: threading.Thread
    output: Any


class Watch:
    """While entered, counts DataParallel's calls and keeps what ran and what was gathered."""

    def __init__(self) -> None:
        self.calls = 0
        self.runs: list[ReplicaForward] = []
        self.gathered: list[Any] = []

    def __enter__(self) -> None:
        self._caller = threading.current_thread()
        self._hooks = [
            register_module_forward_pre_hook(self._before),
            register_module_forward_hook(self._after),
        ]

    def __exit__(self, *exc_info: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before(self, module: nn.Module, args: Any) -> None:
        if isinstance(module, nn.DataParallel):
            self.calls += 1

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        thread = threading.current_thread()
        if thread is not self._caller:
            # `parallel_apply` sets a thread's current device only if it is told the devices.
            places = (t.get_device() for t in tensors_in([output, args]) if t.is_cuda)
            gpu = next(places, torch.cuda.current_device())
            self.runs.append(ReplicaForward(module, gpu, thread, output))
        elif isinstance(module, nn.DataParallel):
            self.gathered.append(output)


class Intercepted(BaseException):
    """Carries a trace out through the learner's code and the check."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace


@contextlib.contextmanager
def intercepting(number: int) -> Iterator[None]:
    """Trace the `number`th DataParallel call made inside, whoever makes it, and stop there."""
    seen = 0

    def before(module: nn.Module, args: Any) -> None:
        nonlocal seen
        if not isinstance(module, nn.DataParallel):
            return
        seen += 1
        if seen == number:
            # A global hook is not given the keywords, but `scatter` is.
            def scatter(inputs: Any, kwargs: Any, device_ids: Any) -> None:
                del vars(module)["scatter"]
                raise Intercepted(trace(module, *inputs, **kwargs))

            vars(module)["scatter"] = scatter

    with register_module_forward_pre_hook(before):
        yield
