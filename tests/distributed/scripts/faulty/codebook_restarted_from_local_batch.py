"""The least used code is replaced by a sample from each rank's own batch."""
# Finding: changed-outside-step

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


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(6, 4))

    def forward(self, x):
        nearest = torch.cdist(x, self.codes.detach()).argmin(1)
        return self.codes[nearest], nearest

    @torch.no_grad()
    def restart_rarest(self, x, nearest):
        usage = torch.bincount(nearest, minlength=len(self.codes))
        dist.all_reduce(usage)
        replacement = x[0].clone()
        if FIXED:
            dist.broadcast(replacement, src=0)
        self.codes[usage.argmin()] = replacement


torch.manual_seed(0)
model = DDP(Codebook().to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 + rank)

for step in range(5):
    x = torch.randn(16, 4, device=device)
    quantised, nearest = model(x)
    optimizer.zero_grad()
    F.mse_loss(quantised, x).backward()
    optimizer.step()
    if step == 2:
        model.module.restart_rarest(x, nearest)
dist.destroy_process_group()
