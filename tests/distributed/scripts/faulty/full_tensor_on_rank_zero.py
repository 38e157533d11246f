"""Only rank 0 gathers the sharded weights for the checkpoint."""
# Finding: collective-mismatch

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

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)).to(device)
fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(1 + rank)


def save(path):
    if rank != 0 and not FIXED:
        return
    state = {name: value.full_tensor().cpu() for name, value in model.state_dict().items()}
    if rank == 0:
        torch.save(state, path)


for step in range(4):
    x = torch.randn(16, 8, device=device)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :2]).backward()
    optimizer.step()
    if step % 2 == 1:
        save(f"step_{step}.pt")
dist.destroy_process_group()
