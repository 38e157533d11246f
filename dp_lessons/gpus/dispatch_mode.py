"""Below autograd: follows devices through the kernels that C++ calls.

It sees backward passes, TorchScript, and those calls from Python whose tensors are on several
devices. A call whose tensors share one device goes around it (see `operators`).
"""

from typing import Any

import torch
from torch._C import DisableTorchFunction, _current_autograd_node
from torch.utils._python_dispatch import TorchDispatchMode

from dp_lessons.gpus import random, rules
from dp_lessons.gpus.errors import hide_own_frames
from dp_lessons.gpus.state import CPU, machines, thread
from dp_lessons.gpus.tags import TAG, gpu_of, holder, settle, tensors_in

_VIEW, _RANDOM, _OPAQUE, _ORDINARY = range(4)
_kinds: dict[Any, int] = {}


def _kind(op: Any) -> int:
    if op.namespace in ("profiler", "c10d"):
        return _OPAQUE
    if op.is_view and op is not torch.ops.aten.detach.default:
        return _VIEW
    return _RANDOM if torch.Tag.nondeterministic_seeded in op.tags else _ORDINARY


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that this asks for costs a two-second import

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            with DisableTorchFunction():
                call = getattr(func, "_op", func)
                kind = _kinds.get(call)
                if kind is None:
                    kind = _kinds[call] = _ORDINARY if call is func else _kind(func)
                if kind in (_VIEW, _OPAQUE) or not machines:
                    return call(*args, **kwargs)
                return self._run(func, call, kind, args, kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    def _run(self, op: Any, call: Any, kind: int, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = tensors_in((*args, *kwargs.values()) if kwargs else args)
        devices = {getattr(holder(tensor), TAG, None) for tensor in operands} - {None}
        index: int | None
        if len(devices) == 1:
            (index,) = devices
        elif not devices:
            index = _accumulating_device()
        elif op is call or (not thread.strict and _current_autograd_node() is not None):
            # torch's derivative formulas are right on real GPUs. Their own moves between
            # devices do nothing here, so checking them would only raise false errors.
            index = next(index for index in map(gpu_of, operands) if index != CPU)
        else:
            index = rules.result_device(op, args, kwargs)
            if index is None:
                return self._run_composite(op, args, kwargs)

        if index is None:
            return (
                random.draw(CPU, call, args, kwargs) if kind == _RANDOM else call(*args, **kwargs)
            )
        result = (
            random.draw(index, call, args, kwargs) if kind == _RANDOM else call(*args, **kwargs)
        )
        if index != CPU or thread.strict:
            settle(result, index)
        return result

    def _run_composite(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that calls others, and watch those."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def _accumulating_device() -> int | None:
    """If a gradient made from nothing is being stored on a leaf, that leaf's device."""
    leaf = getattr(_current_autograd_node(), "variable", None)
    return gpu_of(leaf) if isinstance(leaf, torch.Tensor) else None
