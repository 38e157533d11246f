"""DistributedDataParallel's parts, by hand. Each runs in every rank."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dp_lessons.lessons.write_ddp import pass_on


# %% write-ddp/broadcast
def copy_from_rank_0(model: nn.Module) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        dist.broadcast(tensor.detach(), src=0)


# %% write-ddp/hooks
def average_gradients(model: nn.Module) -> None:
    """What is already in `.grad` is equal on all ranks, so averaging it again does no harm."""

    def average(parameter: Tensor) -> None:
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)

    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(average)


# %% write-ddp/buckets
def average_in_buckets(gradients: list[Tensor], limit: int) -> None:
    buckets: list[list[Tensor]] = []
    for gradient in gradients:
        if not buckets or sum(each.numel() for each in buckets[-1]) + gradient.numel() > limit:
            buckets.append([])
        buckets[-1].append(gradient)
    for bucket in buckets:
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat, dist.ReduceOp.AVG)
        parts = flat.split([gradient.numel() for gradient in bucket])
        for gradient, part in zip(bucket, parts, strict=True):
            gradient.copy_(part.view_as(gradient))


# %% write-ddp/ring
def ring_all_reduce(tensor: Tensor) -> None:
    """In both halves, a rank passes on the chunk that it received in the step before."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    chunks = tensor.tensor_split(ranks)
    for step in range(2 * (ranks - 1)):
        target = chunks[(rank - step - 1) % ranks]
        arrived = torch.empty_like(target)
        pass_on(chunks[(rank - step) % ranks], arrived)
        target.copy_(target + arrived if step < ranks - 1 else arrived)
