"""Gradients under DDP that equal those of one device on the whole batch."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class GatherWithGradient(torch.autograd.Function):
    """`GatherWithGradient.apply(rows)` joins the rows of all ranks, which have equally many."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)  # every rank's loss depends on this rank's rows
        return total.chunk(dist.get_world_size())[dist.get_rank()]


def pair_loss(a: Tensor, b: Tensor) -> Tensor:
    scores = a @ GatherWithGradient.apply(b).T
    partners = torch.arange(len(a), device=a.device) + dist.get_rank() * len(a)
    return F.cross_entropy(scores, partners)
