"""What differs between the supported releases of torch. Features are looked for, not versions."""

import sys
from types import FrameType
from typing import Any

import torch

OLDEST, NEWEST_TESTED = "2.11", "2.16"

_ASKING = (
    torch._C._has_torch_function,
    torch._C._has_torch_function_unary,
    torch._C._has_torch_function_variadic,
)


def redispatch_function(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `func` past its own `__torch_function__` dispatch, but not past that of its calls.

    Before torch had this, dispatch can only be off until the function has asked whether to make it.
    """
    off, earlier = [torch._C.DisableTorchFunction()], sys.getprofile()

    def turn_on() -> None:
        if off:
            sys.setprofile(earlier if callable(earlier) else None)
            off.pop().__exit__(None, None, None)

    def on_event(frame: FrameType, event: str, called: Any) -> None:
        if event == "c_return" and called in _ASKING:
            turn_on()

    off[0].__enter__()
    sys.setprofile(on_event)
    try:
        return func(*args, **kwargs)
    finally:
        turn_on()


redispatch_function = getattr(torch.overrides, "redispatch_function", redispatch_function)
