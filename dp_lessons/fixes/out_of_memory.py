"""Ways to need fewer bytes on each GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


# %% out-of-memory/balance
class LossOfEachRow(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.model(x), y, reduction="none")


def balanced_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return nn.DataParallel(LossOfEachRow(model))(x, y).mean()


# %% out-of-memory/bytes
mebibytes = {
    "after .cuda()": 4,
    "after backward": 8,
    "after Adam's step": 16,
    "after zero_grad": 12,
    "after Adam's step, under DDP on 2 ranks": 20,  # the buckets are one more copy
}


# %% out-of-memory/load
def load(model: nn.Module, path: Any) -> None:
    model.load_state_dict(torch.load(path, map_location="cpu"))


# %% out-of-memory/optimizer
def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), optimizer_class=torch.optim.Adam, lr=0.01)


# %% out-of-memory/budget
def backward_in_pieces(model: nn.Module, x: Tensor, y: Tensor) -> None:
    for x_piece, y_piece in zip(x.chunk(8), y.chunk(8), strict=True):
        share = len(x_piece) / len(x)
        (F.mse_loss(model(x_piece), y_piece) * share).backward()
