"""`torch.FloatTensor`, `torch.cuda.FloatTensor` and their kind, whose types include the device."""

from typing import Any

import torch

from dp_lessons.gpus.patcher import Patches

_KINDS = ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double")


class _LegacyType(type):
    host: Any
    is_cuda: bool

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.Tensor:
        given = args[0] if len(args) == 1 and isinstance(args[0], torch.Tensor) else None
        if given is not None and given.is_cuda != cls.is_cuda:
            wanted, got = ("cuda", given.device) if cls.is_cuda else ("cpu", given.device)
            raise TypeError(
                f"expected TensorOptions(dtype={cls.host.dtype}, device={wanted}) "
                f"(got TensorOptions(dtype={given.dtype}, device={got}))"
            )
        if not cls.is_cuda or given is not None:
            return cls.host(*args, **kwargs)
        return cls.host(*args).cuda(kwargs.get("device"))

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.host) and instance.is_cuda == cls.is_cuda


def _types(module: str) -> dict[str, type]:
    made: dict[str, type] = {}
    for name in (f"{kind}Tensor" for kind in _KINDS):
        host = getattr(torch, name)
        members = {"host": host, "dtype": host.dtype, "layout": host.layout, "is_sparse": False}
        members |= {"is_cuda": module == "torch.cuda", "__module__": module}
        made[name] = _LegacyType(name, (), members)
    return made


_ON_CPU, _ON_GPU = _types("torch"), _types("torch.cuda")


def install(patches: Patches) -> None:
    patches.replace(torch, **_ON_CPU)
    patches.replace(torch.cuda, **_ON_GPU)
