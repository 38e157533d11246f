"""Modules that reach their own layers through `self`, and hooks that cope with replicas."""

import torch
from torch import Tensor, nn


def features_of(wrapped: nn.DataParallel, layer: nn.Module, x: Tensor) -> Tensor:
    """What `layer` outputs for the whole batch during `wrapped(x)`, in order, with gradients."""
    seen: dict[int, Tensor] = {}  # one slot for each GPU, so the threads cannot race

    def keep(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        seen[output.get_device()] = output

    with layer.register_forward_hook(keep):
        wrapped(x)
    return torch.cat([seen[gpu].to(x.device) for gpu in wrapped.device_ids if gpu in seen])
