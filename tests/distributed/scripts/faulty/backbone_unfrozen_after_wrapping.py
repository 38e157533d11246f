"""The backbone is unfrozen after DDP was built, so DDP ignores its gradients."""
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

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
backbone, head = net[0], net[2]
backbone.requires_grad_(False)
model = DDP(net, device_ids=[device])
optimizer = torch.optim.SGD(head.parameters(), lr=0.05)
torch.manual_seed(1 + rank)

for step in range(5):
    if step == 2:
        backbone.requires_grad_(True)
        optimizer.add_param_group({"params": backbone.parameters(), "lr": 0.01})
        if FIXED:
            del model
            model = DDP(net, device_ids=[device])
    x = torch.randn(16, 8, device=device)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :1]).backward()
    optimizer.step()
dist.destroy_process_group()
