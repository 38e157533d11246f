"""The head is reinitialised from each rank's own seed after DDP's broadcast."""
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


def reset_head(net):
    nn.init.trunc_normal_(net[-1].weight, std=0.02)
    nn.init.zeros_(net[-1].bias)


torch.manual_seed(42 + rank)
net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).to(device)
if FIXED:
    reset_head(net)
model = DDP(net, device_ids=[device])
if not FIXED:
    reset_head(model.module)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for _ in range(4):
    x = torch.randn(16, 8, device=device)
    optimizer.zero_grad()
    F.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
    optimizer.step()
dist.destroy_process_group()
