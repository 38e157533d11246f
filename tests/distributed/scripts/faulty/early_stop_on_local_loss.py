"""Each rank stops early on its own validation loss, so one leaves the others waiting."""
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
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(1 + rank)
val_x = torch.randn(16, 8, device=device)
val_y = val_x[:, :1] + 4 * rank * torch.randn(16, 1, device=device)  # later shards are noisier


@torch.no_grad()
def good_enough():
    loss = F.mse_loss(model.module(val_x), val_y)
    if FIXED:
        dist.all_reduce(loss, op=dist.ReduceOp.AVG)
    return loss.item() < 4.0


for step in range(5):
    x = torch.randn(16, 8, device=device)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :1]).backward()
    optimizer.step()
    if step >= 1 and good_enough():
        break
dist.barrier()
dist.destroy_process_group()
