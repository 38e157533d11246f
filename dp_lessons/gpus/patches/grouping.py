"""Helpers in C++ that group, nest or bucket tensors, and would lose track of their devices."""

from collections.abc import Callable
from itertools import compress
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
            # A None in the first list is refused by torch itself, below.
            gpus = [gpu_of(first) for first in lists[0] if first is not None] if lists else []
            for others in lists[1:]:
                for other, gpu in zip(others, gpus, strict=False):
                    if other is not None and not _may_join(other, gpu):
                        raise RuntimeError(_MISMATCH)
        # Torch sees one real device, so each of its groups is split by simulated GPU.
        groups = {}
        for (host_device, dtype), (members, positions) in original(lists, True).items():
            for gpu in dict.fromkeys(gpus[position] for position in positions):
                is_here = [gpus[position] == gpu for position in positions]
                device = host_device if gpu == CPU else DEVICES[gpu]
                groups[device, dtype] = (
                    [list(compress(tensors, is_here)) for tensors in members],
                    list(compress(positions, is_here)) if with_indices else [],
                )
        return groups

    return group


def _may_join(tensor: Tensor, gpu: int) -> bool:
    """An optimizer's `step` is a scalar that may stay on the CPU."""
    return gpu_of(tensor) == gpu or (gpu_of(tensor) == CPU and tensor.numel() == 1)


def _nested(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A nested tensor is on the device of its first item."""

    def nested_tensor(items: list[Any], **options: Any) -> Tensor:
        with DisableTorchFunction():
            home = gpu_of(items[0]) if items and isinstance(items[0], Tensor) else CPU
            return create(original, (items,), options, home=home)

    return nested_tensor


def _from_bucket(method: Callable[..., Any]) -> Callable[..., Any]:
    """A gradient bucket's tensors are on the device of its parameters."""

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
