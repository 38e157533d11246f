"""The attributes and methods of a tensor that speak of its device."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from dp_lessons.gpus.machine import CPU, DEVICES, device_name, thread
from dp_lessons.gpus.ops import hooks, moves
from dp_lessons.gpus.ops.moves import PINNED, Kwargs
from dp_lessons.gpus.simulator_errors import not_simulated
from dp_lessons.gpus.tags import TAG, gpu_of, holder, settle, tag


def device(func: Any, args: Any, kwargs: Kwargs) -> torch.device:
    index = getattr(holder(args[0]), TAG, CPU)
    return func(*args) if index == CPU else DEVICES[index]


def is_cuda(func: Any, args: Any, kwargs: Kwargs) -> bool:
    return gpu_of(args[0]) != CPU or func(*args)


def is_cpu(func: Any, args: Any, kwargs: Kwargs) -> bool:
    return gpu_of(args[0]) == CPU and func(*args)


def get_device(func: Any, args: Any, kwargs: Kwargs) -> int:
    index = gpu_of(args[0])
    return func(*args) if index == CPU else index


def numpy(func: Any, args: Any, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if (index := gpu_of(tensor)) == CPU:
        return func(*args, **kwargs)
    if not kwargs.get("force"):
        raise TypeError(
            f"can't convert {device_name(index)} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return func(moves.copy_to(tensor.detach(), CPU), **kwargs)


def host_only(func: Any, args: Any, kwargs: Kwargs) -> Any:
    """`apply_`, `map_` and `map2_`."""
    if gpu_of(args[0]) != CPU:
        raise TypeError(f"{func.__name__} is only implemented on CPU tensors")
    return func(*args, **kwargs)


def legacy_type(func: Any, args: Any, kwargs: Kwargs) -> Any:
    """`Tensor.type`, whose type names include the kind of device."""
    tensor, source = args[0], gpu_of(args[0])
    wanted = args[1] if len(args) > 1 else kwargs.get("dtype")
    if wanted is None:
        return func(tensor) if source == CPU else f"torch.cuda{func(tensor)[5:]}"
    if isinstance(wanted, torch.dtype):
        return moves.to(func, (tensor, wanted), {})
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    target = CPU
    if name.startswith("torch.cuda."):
        target = thread.device if source == CPU else source
    converted = moves.run_on(source, func, (tensor, name.replace(".cuda.", ".")), {})
    return moves.move(converted, target)


def pin_memory(func: Any, args: Any, kwargs: Kwargs) -> Tensor:
    tensor = args[0]
    if gpu_of(tensor) != CPU:
        name = legacy_type(Tensor.type, (tensor,), {})
        raise RuntimeError(f"cannot pin '{name}' only dense CPU tensors can be pinned")
    if not is_pinned(func, args, kwargs):
        tensor = moves.copy_to(tensor, CPU)
        setattr(holder(tensor), PINNED, True)
    return tensor


def is_pinned(func: Any, args: Any, kwargs: Kwargs) -> bool:
    return getattr(holder(args[0]), PINNED, False)


def record_stream(func: Any, args: Any, kwargs: Kwargs) -> None:
    """Work is done by the time a call returns, so no stream can still need the memory."""


def set_grad(func: Any, args: Any, kwargs: Kwargs) -> None:
    tensor, gradient = args
    if isinstance(gradient, Tensor) and (home := gpu_of(tensor)) != (found := gpu_of(gradient)):
        if CPU in (home, found):
            kinds = ("cpu", "cuda") if found == CPU else ("cuda", "cpu")
            raise RuntimeError(
                f"attempting to assign a gradient with device type '{kinds[0]}' to a tensor with "
                f"device type '{kinds[1]}'. Please ensure that the gradient and the tensor are on "
                "the same device"
            )
        raise RuntimeError(
            f"attempting to assign a gradient located on device with index '{found}' to a tensor "
            f"located on device with index '{home}'. Please ensure that the gradient and the "
            "tensor are on the same device"
        )
    func(*args)


def get_grad(func: Any, args: Any, kwargs: Kwargs) -> Tensor | None:
    gradient = func(*args)
    if gradient is not None and not hasattr(storage := holder(gradient), TAG):
        tag(storage, gpu_of(args[0]))
    return gradient


def set_data(func: Any, args: Any, kwargs: Kwargs) -> None:
    """`tensor.data = ...`, which is how `Module.to` moves a parameter."""
    tensor = args[0]
    before = gpu_of(tensor)
    func(*args)
    if gpu_of(tensor) != before:
        with DisableTorchFunction():
            if tensor.is_leaf:
                settle(tensor.grad, before)  # the gradient stays on the old device
            hooks.follow(tensor)
            _renew_accumulator(tensor)


def _renew_accumulator(tensor: Tensor) -> None:
    """A move drops the node that accumulates a gradient, and DDP's hooks with it. C++ saw no move,
    but does the same for a change of dtype."""
    if tensor.requires_grad and type(tensor) in (Tensor, torch.nn.Parameter):
        data = tensor.data
        if data.layout is torch.strided:
            tensor.data = data.new_empty(0, dtype=torch.half if data.itemsize > 2 else torch.float)
            tensor.data = data


def export_pointer(func: Any, args: Any, kwargs: Kwargs) -> Any:
    """`__dlpack__` and `__cuda_array_interface__`, which hand memory to other GPU libraries."""
    if gpu_of(args[0]) != CPU:
        raise not_simulated("Sharing GPU memory with another library", "Call .cpu() first.")
    return func(*args, **kwargs)


def name_device(func: Any, args: Any, kwargs: Kwargs) -> Any:
    """`torch.device` and `Module.to`: C++ reads a bare index as one of the real accelerator."""
    if args and type(args[0]) is int:
        if args[0] < 0:
            raise RuntimeError("Device index must not be negative")
        args = (f"cuda:{args[0]}", *args[1:])
    elif type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": f"cuda:{kwargs['device']}"}
    result = func(*args, **kwargs)
    if func is not torch.device and args and isinstance(args[0], Tensor):
        return (device(Tensor.device.__get__, args[:1], {}), *result[1:])
    return result


_Base: Any = torch._C.TensorBase
HANDLERS = {
    _Base.device.__get__: device,
    _Base.is_cuda.__get__: is_cuda,
    _Base.is_cpu.__get__: is_cpu,
    _Base.grad.__get__: get_grad,
    _Base.grad.__set__: set_grad,
    _Base.data.__set__: set_data,
    _Base.get_device: get_device,
    _Base.numpy: numpy,
    _Base.apply_: host_only,
    _Base.map_: host_only,
    _Base.map2_: host_only,
    _Base.type: legacy_type,
    _Base.pin_memory: pin_memory,
    _Base.is_pinned: is_pinned,
    _Base.record_stream: record_stream,
    _Base.to: moves.to,
    _Base.cuda: moves.cuda,
    _Base.cpu: moves.cpu,
    _Base.type_as: moves.type_as,
    Tensor.__dlpack__: export_pointer,
    vars(Tensor)["__cuda_array_interface__"].__get__: export_pointer,
    Tensor.register_hook: hooks.register_hook,
    torch.get_device: get_device,
    torch.device: name_device,
    torch._C._nn._parse_to: name_device,
}
