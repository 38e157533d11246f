"""Keeping the function mode on inside a call that it handles, where torch turns it off."""

from typing import Any

from torch import Tensor
from torch._C import _pop_torch_function_stack, _push_on_torch_function_stack

from dp_lessons.gpus.machine import thread
from dp_lessons.gpus.torch_versions import redispatch_function


def with_mode_inside(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a call that the mode has already seen, so that it sees those which the call makes."""
    _push_on_torch_function_stack(thread.mode)
    try:
        for kind in types:
            if kind is not Tensor:
                result = kind.__torch_function__(func, types, args, kwargs)
                if result is not NotImplemented:
                    return result
        return redispatch_function(func, types, args, kwargs)
    finally:
        _pop_torch_function_stack()
