"""Helpers in C++ that sort tensors into groups, and would lose track of their devices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from dp_lessons.gpus.machine import CPU, DEVICES
from dp_lessons.gpus.ops.moves import create
from dp_lessons.gpus.patcher import Patches
from dp_lessons.gpus.tags import gpu_of, settle

Lists = list[list[Tensor | None]]
_MISMATCH = (
    "Tensors of the same index must be on the same device and the same dtype except `step` "
    "tensors that can be CPU and float32/64 notwithstanding"
)


def _by_device(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the grouping behind the `foreach` optimizers, gradient clipping and GradScaler."""

    def group(lists: Lists, with_indices: bool) -> dict[Any, Any]:
        with DisableTorchFunction():
            devices = [gpu_of(first) for first in lists[0] if first is not None] if lists else []
            for others in lists[1:]:
                for other, index in zip(others, devices, strict=False):
                    found = index if other is None else gpu_of(other)
                    if found != index and not (found == CPU and other.numel() == 1):  # type: ignore[union-attr]
                        raise RuntimeError(_MISMATCH)
        groups = {}
        for (real, dtype), (members, indices) in original(lists, True).items():
            for index in dict.fromkeys(devices[i] for i in indices):
                kept = [n for n, i in enumerate(indices) if devices[i] == index]
                groups[real if index == CPU else DEVICES[index], dtype] = (
                    [[tensors[n] for n in kept] if tensors else [] for tensors in members],
                    [indices[n] for n in kept] if with_indices else [],
                )
        return groups

    return group


def _nested(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def nested_tensor(items: list[Any], **options: Any) -> Tensor:
        with DisableTorchFunction():
            home = gpu_of(items[0]) if items and isinstance(items[0], Tensor) else CPU
            return create(original, (items,), options, home=home)

    return nested_tensor


def _from_bucket(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(bucket: Any) -> Any:
        result = method(bucket)
        with DisableTorchFunction():
            settle(result, gpu_of(bucket.parameters()[0]))
        return result

    return call


def install(patches: Patches) -> None:
    grouper = torch._C._group_tensors_by_device_and_dtype
    patches.replace(torch._C, _group_tensors_by_device_and_dtype=_by_device(grouper))
    nested = torch.nested._nested
    patches.replace(nested, nested_tensor=_nested(nested.nested_tensor))
    if torch.distributed.is_available():  # what DDP hands to a communication hook
        bucket = torch.distributed.GradBucket
        patches.replace(
            bucket, buffer=_from_bucket(bucket.buffer), gradients=_from_bucket(bucket.gradients)
        )
