"""Storages that know their device, which is all that pickling, saving and loading need."""

from typing import Any

import torch
from torch import UntypedStorage
from torch._C import StorageBase

from dp_lessons.gpus.patches import Patches
from dp_lessons.gpus.state import CPU, DEVICES, gpu_named
from dp_lessons.gpus.tags import TAG

_Base: Any = StorageBase


def _new(cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
    index = CPU if kwargs.get("device") is None else gpu_named(kwargs["device"])
    if index == CPU:
        return _Base.__new__(cls, *args, **kwargs)
    storage = _Base.__new__(cls, *args, **{**kwargs, "device": "cpu"})
    setattr(storage, TAG, index)
    return storage


def _device(storage: UntypedStorage) -> torch.device:
    index = getattr(storage, TAG, CPU)
    return _Base.device.__get__(storage) if index == CPU else DEVICES[index]


def _is_shared(storage: UntypedStorage) -> bool:
    return getattr(storage, TAG, CPU) != CPU or _Base.is_shared(storage)


def install(patches: Patches) -> None:
    patches.replace(
        UntypedStorage,
        __new__=staticmethod(_new),
        device=property(_device),
        new=lambda storage: UntypedStorage(device=storage.device),
        is_shared=_is_shared,
    )
