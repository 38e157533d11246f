"""Gradients under DDP that equal those of one device on the whole batch."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


# %% the-wrong-average/tokens
def accumulate(model: nn.Module, micro_batches: Any) -> None:
    tokens = torch.stack([(target != -100).sum() for _, target in micro_batches]).sum()
    dist.all_reduce(tokens)
    for x, target in micro_batches:
        loss = F.cross_entropy(model(x).flatten(0, 1), target.flatten(), reduction="sum")
        (loss * dist.get_world_size() / tokens).backward()


# %% the-wrong-average/no-sync
def accumulate_quietly(model: Any, micro_batches: Any) -> None:
    for number, (x, y) in enumerate(micro_batches, 1):
        with contextlib.nullcontext() if number == len(micro_batches) else model.no_sync():
            (F.mse_loss(model(x), y) / len(micro_batches)).backward()


# %% the-wrong-average/clip
def clipped_step(model: nn.Module, optimizer: Any, micro_batches: Any, max_norm: float) -> float:
    optimizer.zero_grad()
    for x, y in micro_batches:
        (F.mse_loss(model(x), y) / len(micro_batches)).backward()
    whole_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    return whole_norm.item()


# %% the-wrong-average/contrastive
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
