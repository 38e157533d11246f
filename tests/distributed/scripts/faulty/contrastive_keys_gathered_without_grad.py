"""The keys are gathered under no_grad, so the loss trains only the query side."""
# Finding: gather-cuts-gradient

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()


class GatherWithGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, local):
        return gather(local)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad)
        return grad.chunk(world)[rank]


@torch.no_grad()
def gather(local):
    parts = [torch.empty_like(local) for _ in range(world)]
    dist.all_gather(parts, local.contiguous())
    return torch.cat(parts)


torch.manual_seed(0)
model = DDP(nn.Linear(8, 4).to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.manual_seed(1 + rank)

for _ in range(4):
    x = torch.randn(8, 8, device=device)
    views = torch.cat([x + 0.3 * torch.randn_like(x) for _ in range(2)])
    queries, keys = F.normalize(model(views), dim=1).chunk(2)
    all_keys = GatherWithGrad.apply(keys) if FIXED else gather(keys)
    labels = torch.arange(len(x), device=device) + rank * len(x)
    optimizer.zero_grad()
    F.cross_entropy(queries @ all_keys.T / 0.2, labels).backward()
    optimizer.step()
dist.destroy_process_group()
