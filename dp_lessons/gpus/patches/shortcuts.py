"""Calls that a training step makes many times and that no device affects skip the mode."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DisableTorchFunction

from dp_lessons.gpus.patcher import Patches


def _unseen(func: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(func)
    def call(*args: Any) -> Any:
        with DisableTorchFunction():
            return func(*args)

    return call


def install(patches: Patches) -> None:
    base: Any = torch._C.TensorBase
    patches.replace(
        torch.Tensor,
        is_complex=_unseen(base.is_complex),
        element_size=_unseen(base.element_size),
        is_sparse=property(_unseen(base.is_sparse.__get__)),
    )
    label = torch.autograd.profiler.record_function
    patches.replace(label, __enter__=_unseen(label.__enter__), __exit__=_unseen(label.__exit__))
