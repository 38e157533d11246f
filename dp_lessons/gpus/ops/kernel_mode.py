"""The base of the simulator's dispatch modes, which look at kernels on plain tensors only."""

from typing import Any

from torch._C import DisableTorchFunction
from torch._ops import HigherOrderOperator

from dp_lessons.gpus.tags import is_wrapper
from dp_lessons.introspect.torch_internals import DispatchMode


class KernelMode(DispatchMode):
    supports_higher_order_operators = True

    def run_kernel(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented  # the subclass runs, and its own kernels come back here
        if isinstance(func, HigherOrderOperator):  # Python code, which the function mode follows
            return func(*args, **kwargs or {})
        with DisableTorchFunction():
            return self.run_kernel(func, args, kwargs or {})
