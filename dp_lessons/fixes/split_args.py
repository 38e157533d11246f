"""Ways to hand every replica the whole of an argument, with its gradients."""

from typing import Any

import torch
from torch import Tensor


class Whole:
    """Carries tensors past scatter uncut, alone or nested in lists, tuples and dicts.

    Call `wrapped(x, Whole(weights))`, by position, and `whole.to(x.device)` inside forward.
    Gradients of any order flow back to the original tensors.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def to(self, device: torch.device) -> Any:
        def move(item: Any) -> Any:
            if isinstance(item, Tensor):
                return item.to(device)
            if isinstance(item, dict):
                return {key: move(part) for key, part in item.items()}
            if isinstance(item, list | tuple):
                rebuild = getattr(item, "_make", type(item))  # named tuples have _make
                return rebuild(move(part) for part in item)
            return item

        return move(self.value)
