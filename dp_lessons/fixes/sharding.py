"""Training a model of which each rank holds a part."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard


# %% sharding/order
def prepare(model: nn.Sequential) -> torch.optim.Optimizer:
    for layer in model:
        fully_shard(layer)
    fully_shard(model)
    return torch.optim.SGD(model.parameters(), lr=0.1)  # now these are the shards


# %% sharding/norm
def clip_shards_(shards: list[Tensor], max_norm: float) -> float:
    squares = torch.stack([shard.square().sum() for shard in shards]).sum()
    dist.all_reduce(squares)
    norm = squares.sqrt().item()
    for shard in shards:
        shard.mul_(min(max_norm / (norm + 1e-6), 1))
    return norm


# %% sharding/checkpoint
def save_whole(model: nn.Module, path: Any) -> None:
    """Every rank must call it. One tensor at a time is whole on a GPU."""
    state = {name: value.full_tensor().cpu() for name, value in model.state_dict().items()}
    if dist.get_rank() == 0:
        torch.save(state, path)
    dist.barrier()


# %% sharding/tied
def shard_tied(model: Any) -> None:
    for block in model.blocks:
        fully_shard(block)
    fully_shard(model)  # this unit gets what is left: the one matrix of embed and head


# %% sharding/tensor-parallel
def summed(tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return summed(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return summed(gradients[0])


def split_mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return SumInForward.apply(F.gelu(SumInBackward.apply(x) @ up.T) @ down.T)
