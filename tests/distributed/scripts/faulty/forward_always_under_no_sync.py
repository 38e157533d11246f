"""The last micro-batch's forward pass is under no_sync too, so gradients stay local."""
# Finding: never-averaged

import contextlib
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
MICRO_BATCHES = 3


def sync_if(condition):
    return contextlib.nullcontext() if condition else model.no_sync()


for _ in range(3):
    optimizer.zero_grad()
    for micro in range(MICRO_BATCHES):
        last = micro == MICRO_BATCHES - 1
        x = torch.randn(8, 8, device=device)
        with sync_if(last and FIXED):
            loss = F.mse_loss(model(x), x[:, :1]) / MICRO_BATCHES
        with sync_if(last):
            loss.backward()
    optimizer.step()
dist.destroy_process_group()
