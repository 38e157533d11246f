"""Freezing parameters without hiding them from torch."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# %% keyerror-on-replicate/when
outcome = {
    "nothing frozen, 2 GPUs": "runs",  # nothing is hidden
    "frozen, 1 GPU": "runs",  # nothing is replicated
    "frozen, 2 GPUs, a batch of 1 row": "KeyError",  # one replica is still a replica
    "frozen, 2 GPUs, inside nn.Sequential": "runs",  # only the root's method is called
}


# %% keyerror-on-replicate/contract
class Net(nn.Module):
    """The filter has a name of its own, and `parameters()` is torch's."""

    def __init__(self, width: int, frozen: bool = True) -> None:
        super().__init__()
        self.backbone = nn.Linear(width, width).requires_grad_(not frozen)
        self.head = nn.Linear(width, 1)
        self.gain = nn.Parameter(torch.ones(1))

    def trainable_parameters(self) -> Iterator[nn.Parameter]:
        return (p for p in self.parameters() if p.requires_grad)

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * self.head(self.backbone(x).tanh())


# %% keyerror-on-replicate/freeze
def fine_tune(
    wrapped: nn.DataParallel, batches: Iterable[tuple[Tensor, Tensor]], frozen_steps: int
) -> None:
    """Train the head alone for `frozen_steps` steps, and everything after that."""
    backbone = wrapped.module.backbone
    # Hand over everything: a parameter without a gradient is skipped, weight decay included.
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    for step, (x, y) in enumerate(batches):
        backbone.requires_grad_(step >= frozen_steps)
        optimizer.zero_grad()
        F.mse_loss(wrapped(x), y).backward()
        optimizer.step()


# %%
def trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The parameters that are not frozen, of any module, wrapped or not."""
    return [p for p in module.parameters() if p.requires_grad]
