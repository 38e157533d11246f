"""On resuming, only rank 0 restores the optimizer's momentum."""
# Finding: stepped-differently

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

torch.manual_seed(0)
model = DDP(nn.Linear(8, 1).to(device), device_ids=[device])
torch.manual_seed(1 + rank)


def make_optimizer():
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def train(optimizer, steps):
    for _ in range(steps):
        x = torch.randn(16, 8, device=device)
        optimizer.zero_grad()
        F.mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()


optimizer = make_optimizer()
train(optimizer, 2)
if rank == 0:
    torch.save(optimizer.state_dict(), "optimizer.pt")
dist.barrier()

optimizer = make_optimizer()
if rank == 0 or FIXED:
    optimizer.load_state_dict(torch.load("optimizer.pt", map_location=device))
train(optimizer, 3)
dist.destroy_process_group()
