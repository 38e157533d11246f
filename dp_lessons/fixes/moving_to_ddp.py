"""The parts of a DistributedDataParallel script. Each runs in every rank."""

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


# %% moving-to-ddp/port
def train(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> None:
    """Each rank trains on its part of every batch, and backward averages the gradients."""
    gpu = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    wrapped = DistributedDataParallel(model.cuda(), device_ids=[gpu])
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    for x, y in batches:
        x, y = x.chunk(ranks)[rank], y.chunk(ranks)[rank]
        optimizer.zero_grad()
        F.mse_loss(wrapped(x.cuda()), y.cuda()).backward()
        optimizer.step()
    dist.destroy_process_group()


# %% moving-to-ddp/sampler
def epochs_of(dataset: Any, batch_size: int, epochs: int) -> list[list[Tensor]]:
    """This rank's batches, epoch by epoch."""
    sampler: DistributedSampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size, sampler=sampler)
    result = []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)  # the shuffle's seed, on which all ranks agree
        result.append(list(loader))
    return result


# %% moving-to-ddp/metrics
def accuracy(logits: Tensor, labels: Tensor) -> float:
    """The accuracy over all ranks' rows. Every rank must call it."""
    counts = torch.tensor([(logits.argmax(1) == labels).sum(), len(labels)], device=logits.device)
    dist.all_reduce(counts)
    return (counts[0] / counts[1]).item()


# %% moving-to-ddp/survivors
still_fails = {
    "unmoved attributes": True,  # .cuda() misses it, with or without a wrapper
    "lost buffers": False,  # forward runs on your own module
    "KeyError on replicate": False,  # nothing is replicated
    "split arguments": False,  # arguments are moved, never cut
    "Tensor or Parameter": False,  # the weights are your own Parameters
}

# %% moving-to-ddp/torchrun
cluster = {
    "WORLD_SIZE": 12,
    "RANK": 6,  # node 0 has ranks 0 to 3
    "LOCAL_RANK": 2,
    "the GPU it should use": 2,  # LOCAL_RANK: this node has no GPU 6
    "rows behind each optimizer step": 384,
}
