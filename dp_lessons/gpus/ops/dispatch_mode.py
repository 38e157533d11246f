"""Below autograd: follows devices through the kernels that one call into C++ reaches.

This is slow, so it is only on for a call whose tensors are on several devices, and for TorchScript.
"""

from collections.abc import Callable
from typing import Any

import torch

from dp_lessons.gpus.machine import CPU
from dp_lessons.gpus.ops import random, rules
from dp_lessons.gpus.ops.kernel_mode import KernelMode
from dp_lessons.gpus.simulator_errors import hide_own_frames
from dp_lessons.gpus.tags import settle, tag_of, tensors_in


class _Watcher(KernelMode):
    def run_kernel(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        devices = set(map(tag_of, tensors_in((*args, *kwargs.values())))) - {None}
        index = next(iter(devices), None)
        if len(devices) > 1:
            index = rules.result_device(op, args, kwargs)
            if index is None:
                key = torch._C.DispatchKey.CompositeExplicitAutograd
                return watch(op._op_dk, (key, *args), kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            result = random.draw(CPU if index is None else index, op._op, args, kwargs)
        else:
            result = op._op(*args, **kwargs)
        if index is not None:
            settle(result, index)
        return result


_watcher = _Watcher()


def watch(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a call, and apply CUDA's rules to each kernel that it runs."""
    torch._C._push_on_torch_dispatch_stack(_watcher)
    try:
        return func(*args, **kwargs)
    except BaseException as error:
        hide_own_frames(error)
        raise
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def inside_another_mode() -> bool:
    """Whether this call comes from some `__torch_dispatch__`, which is handed C++'s temporaries."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ZeroTensor)
