"""Storages that know their device, which is all that pickling, saving and loading need."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import DisableTorchFunction, StorageBase
from torch.multiprocessing import reductions

from dp_lessons.gpus.machine import CPU, DEVICES, device_name, gpu_named, thread
from dp_lessons.gpus.patcher import Patches
from dp_lessons.gpus.tags import TAG, gpu_of, place, tag

_Base: Any = StorageBase
_make_wrapper: Any = Tensor._make_wrapper_subclass


def _new(cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
    index = CPU if kwargs.get("device") is None else gpu_named(kwargs["device"])
    if index == CPU:
        return _Base.__new__(cls, *args, **kwargs)
    storage = _Base.__new__(cls, *args, **{**kwargs, "device": "cpu"})
    tag(storage, index)
    return storage


def _device(storage: UntypedStorage) -> torch.device:
    index = getattr(storage, TAG, CPU)
    return _Base.device.__get__(storage) if index == CPU or thread.sharing else DEVICES[index]


def _is_shared(storage: UntypedStorage) -> bool:
    return storage.device.type == "cuda" or _Base.is_shared(storage)


def _resize(storage: UntypedStorage, size: int) -> UntypedStorage:
    """This is how FSDP frees and brings back a layer's weights."""
    _Base.resize_(storage, size)
    if hasattr(storage, TAG):
        tag(storage, getattr(storage, TAG))
    return storage


def _wrapper(kind: type, *args: Any, **kwargs: Any) -> Tensor:
    """A subclass's outer tensor, which must be on the CPU like all others."""
    if kwargs.get("device") is None or (index := gpu_named(kwargs["device"])) == CPU:
        return _make_wrapper(kind, *args, **kwargs)
    outer = _make_wrapper(kind, *args, **{**kwargs, "device": "cpu"})
    setattr(torch._C.TensorBase.untyped_storage(outer), TAG, index)
    return outer


def _set(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`Tensor.set_`, which no mode sees."""
    source = args[0] if args else kwargs.get("source")
    with DisableTorchFunction():
        home = found = gpu_of(tensor)
        if isinstance(source, Tensor):
            found = gpu_of(source)
        elif source is not None:
            found = getattr(getattr(source, "_untyped_storage", source), TAG, CPU)
        if found != home and not tensor.is_meta:
            raise RuntimeError(
                f'Attempted to set the storage of a tensor on device "{device_name(home)}" to a '
                f'storage on different device "{device_name(found)}".  This is no longer allowed; '
                "the devices must match."
            )
        torch._C.TensorBase.set_(tensor, *args, **kwargs)
        return tensor if home == CPU else place(tensor, home)


def _receive(index: int, rebuild: Callable[..., UntypedStorage], args: Any) -> UntypedStorage:
    storage = rebuild(*args)
    tag(storage, index)
    return storage


def _send(pickler: ForkingPickler, value: Any) -> Any:
    """Between processes, shared host memory plays the part of CUDA's shared GPU memory."""
    try:
        thread.sharing = True
        if type(value) in (Tensor, torch.nn.Parameter):
            return reductions.reduce_tensor(value)
        if type(value) is UntypedStorage and getattr(value, TAG, CPU) != CPU:
            return _receive, (getattr(value, TAG), *reductions.reduce_storage(value))
        return NotImplemented
    finally:
        thread.sharing = False


def install(patches: Patches) -> None:
    patches.replace(Tensor, set_=_set, _make_wrapper_subclass=staticmethod(_wrapper))
    patches.add(ForkingPickler, reducer_override=_send)
    patches.replace(
        UntypedStorage,
        __new__=staticmethod(_new),
        device=property(_device),
        new=lambda storage: UntypedStorage(device=storage.device),
        resize_=_resize,
        is_shared=_is_shared,
    )
