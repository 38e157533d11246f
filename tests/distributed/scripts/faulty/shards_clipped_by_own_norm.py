"""A clipping helper scales each rank's gradient shards by the norm of those shards alone."""
# Finding: local-clipping

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

FIXED = "--fixed" in sys.argv
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()


@torch.no_grad()
def clip(parameters, limit):
    shards = [p.grad.to_local() for p in parameters]
    squares = torch.stack([shard.square().sum() for shard in shards]).sum()
    if FIXED:
        dist.all_reduce(squares)
    scale = (limit / (squares.sqrt() + 1e-6)).clamp(max=1.0)
    for shard in shards:
        shard.mul_(scale)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)).to(device)
fully_shard(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 + rank)

for _ in range(4):
    x = torch.randn(16, 8, device=device)
    optimizer.zero_grad()
    F.mse_loss(model(x), 5 * x[:, :2]).backward()
    clip(model.parameters(), 0.5)
    optimizer.step()
dist.destroy_process_group()
