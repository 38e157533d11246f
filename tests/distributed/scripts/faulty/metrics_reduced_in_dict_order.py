"""Metrics are reduced in dict order, which differs by rank, so unrelated sums are added."""
# Finding: collective-mismatch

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
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.manual_seed(1 + rank)
tasks = ["sum", "max"]
totals = {}

for step in range(4):
    task = tasks[(step + rank) % len(tasks)]
    x = torch.randn(16, 8, device=device)
    y = x.sum(1) if task == "sum" else x.amax(1)
    loss = F.mse_loss(model(x).squeeze(1), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    totals[task] = totals.get(task, 0) + loss.detach()

for task in sorted(totals) if FIXED else totals:
    dist.all_reduce(totals[task])
if rank == 0:
    print({task: total.item() / (2 * world) for task, total in totals.items()})
dist.destroy_process_group()
