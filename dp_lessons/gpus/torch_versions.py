"""What differs between the supported releases of torch. Features are looked for, not versions."""

import functools
import itertools
import sys
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch._ops import HigherOrderOperator

OLDEST, NEWEST_TESTED = "2.11", "2.14"

_ASKING = (
    torch._C._has_torch_function,
    torch._C._has_torch_function_unary,
    torch._C._has_torch_function_variadic,
)


class _Innermost(threading.local):
    """The Python function that is being redispatched, and how many of its questions get a no."""

    call: tuple[Any, ...] = ()
    denials = 0


_innermost = _Innermost()


def _call_until(
    is_time: Callable[[str, Any], bool], turn_on: Callable[[], Any], call: Callable[[], Any]
) -> Any:
    """Make a call, and `turn_on` once: at the first profile event that `is_time`, or at the end."""
    earlier, pending = sys.getprofile(), [turn_on]

    def finish() -> None:
        if pending:
            sys.setprofile(earlier if callable(earlier) else None)
            pending.pop()()

    sys.setprofile(lambda frame, event, called: finish() if is_time(event, called) else None)
    try:
        return call()
    finally:
        finish()


def _redispatch_builtin(call: Callable[[], Any]) -> Any:
    """C++ asks unseen, so the modes are put aside until it calls Python, as for a DTensor."""
    stack: Any = torch._C
    modes = [stack._pop_torch_function_stack() for _ in range(stack._len_torch_function_stack())]

    def turn_on() -> None:
        for mode in reversed(modes):
            stack._push_on_torch_function_stack(mode)

    return _call_until(lambda event, called: event == "call", turn_on, call)


def redispatch_function(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `func` past its own `__torch_function__` dispatch, but not past that of its calls.

    Before torch had this, dispatch can only be off until the function has asked whether to make it.
    One that asks twice, as `torch.unique` does, comes back here, and then hears no twice.
    """
    call = functools.partial(func, *args, **kwargs)
    if not isinstance(func, (FunctionType, HigherOrderOperator)):
        return _redispatch_builtin(call)
    outer, this = (_innermost.call, _innermost.denials), (func, *map(id, args[:1]))
    denials = outer[1] + 1 if outer[0] == this else 1
    asked, off = itertools.count(1), torch._C.DisableTorchFunction()

    def has_asked(event: str, called: Any) -> bool:
        return event == "c_return" and called in _ASKING and next(asked) == denials

    _innermost.call, _innermost.denials = this, denials
    off.__enter__()
    try:
        return _call_until(has_asked, lambda: off.__exit__(None, None, None), call)
    finally:
        _innermost.call, _innermost.denials = outer


redispatch_function = getattr(torch.overrides, "redispatch_function", redispatch_function)
