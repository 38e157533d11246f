"""Ways to hand every replica the whole of an argument, with its gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# %% split-args/shapes
shapes = {
    "x (12, 3), weight (4, 3), 4 GPUs": (12, 1),
    "x (12, 3), weight (6, 3), 3 GPUs": (12, 2),
    "x (12, 3), weight (4, 3), 3 GPUs": (8, 2),  # the weight gives two pieces, so two replicas
    "x (12, 3), weight (1, 3), 2 GPUs": (6, 1),
}


# %% split-args/whole
class HandedLinear(nn.Module):
    def forward(self, x: Tensor, params: list[Tensor]) -> Tensor:
        weight, bias = params
        return F.linear(x, weight[0], bias[0])


def parallel_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear` across all GPUs. Scatter cuts a stack of copies into one copy each."""
    wrapped = nn.DataParallel(HandedLinear())
    n = len(wrapped.device_ids)
    return wrapped(x, [weight.expand(n, -1, -1), bias.expand(n, -1)])


# %% split-args/short-batch
def predict(wrapped: nn.DataParallel, x: Tensor, table: Tensor) -> Tensor:
    """Passed by position, spare copies are dropped along with the GPUs that have no rows."""
    tables = table.expand(len(wrapped.device_ids), -1, -1)
    return wrapped(x, tables, True)


# %% split-args/gradients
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
