"""DDP gets the one-rank tensor-parallel group instead of the data-parallel group."""
# Finding: never-averaged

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

TENSOR_PARALLEL = 1
grid = torch.arange(world).view(-1, TENSOR_PARALLEL)
tensor_group, _ = dist.new_subgroups_by_enumeration(grid.tolist())
data_group, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
model = DDP(net, device_ids=[device], process_group=data_group if FIXED else tensor_group)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.manual_seed(1 + rank)

for _ in range(4):
    x = torch.randn(16, 8, device=device)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :1]).backward()
    optimizer.step()
dist.destroy_process_group()
