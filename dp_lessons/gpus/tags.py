"""Where a tensor is. Every tensor lives in host memory; its simulated device is a tag.

The tag is on the storage, so views, `.data`, `.detach()` and `nn.Parameter` inherit it. A storage
without one is on the CPU as far as Python code can see. Inside C++, where every device reads
"cpu", it may instead be a temporary or a gradient, which gets its device on the way out.

Call these with the function mode off: inside a mode's handler, or under `DisableTorchFunction`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableTorchDispatch, _functorch

from dp_lessons.gpus.machine import CPU, machines

TAG = "_simulated_gpu"
MIXED = -2
_PLAIN = frozenset({Tensor, torch.nn.Parameter})

_ATOMS = frozenset({int, float, bool, str, slice, type(None), torch.dtype, torch.Size})
_transforms_active = torch._C._are_functorch_transforms_active
_storage = torch._C.TensorBase.untyped_storage


def is_wrapper(kind: type) -> bool:
    """Whether a subclass, such as DTensor, keeps its numbers in tensors that it holds."""
    return hasattr(kind, "__tensor_flatten__")


def holder(tensor: Tensor) -> Any:
    """The object that carries a tensor's tag."""
    if type(tensor) in _PLAIN and not _transforms_active():
        try:
            return _storage(tensor)
        except RuntimeError:
            pass
    with DisableTorchFunction(), _DisableTorchDispatch():
        if is_wrapper(type(tensor)):
            if machines:
                machines[-1].has_wrappers = True
            return holder(getattr(tensor, tensor.__tensor_flatten__()[0][0]))  # type: ignore[attr-defined]
        while _functorch.is_functorch_wrapped_tensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        try:
            if tensor.layout in (torch.strided, torch.jagged):
                return _storage(tensor)
            with torch._C._DisableFuncTorch(), torch._C._AutoDispatchBelowAutograd():
                return _storage(tensor._values() if tensor.is_sparse else tensor.values())
        except RuntimeError:
            return tensor  # it has no storage at all, like the batched gradients of autograd


def gpu_of(tensor: Tensor) -> int:
    """A tensor's GPU, or CPU."""
    return getattr(holder(tensor), TAG, CPU)


def tag_of(tensor: Tensor) -> int | None:
    """A tensor's GPU, CPU if it is known to be there, or None if it may be a temporary."""
    return getattr(holder(tensor), TAG, None)


def place(tensor: Tensor, index: int) -> Tensor:
    """Put a tensor, and every view of it, on a device."""
    tag(holder(tensor), index)
    return tensor


def tag(storage: Any, index: int) -> None:
    setattr(storage, TAG, index)
    if machines and (ledger := machines[-1].ledger):
        ledger.enter(storage, index)


def settle(result: Any, index: int) -> None:
    """Put those tensors of a result that have no device yet on this one."""
    if isinstance(result, Tensor):
        if not hasattr(storage := holder(result), TAG):
            tag(storage, index)
    elif isinstance(result, (tuple, list)):
        for item in result:
            settle(item, index)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments, in order."""
    found = []
    for value in values:
        if type(value) in _ATOMS:
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(value)
    return found


def common_device(tensors: list[Tensor]) -> int:
    """The one device that some tensors are on, or MIXED."""
    common = None
    for tensor in tensors:
        index = getattr(holder(tensor), TAG, CPU)
        if common is None:
            common = index
        elif index != common:
            return MIXED
    return CPU if common is None else common
