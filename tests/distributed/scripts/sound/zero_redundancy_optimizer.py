"""Shard Adam's state over the ranks and consolidate it before saving."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
net = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)).to(gpu)
model = DDP(net, device_ids=[gpu], gradient_as_bucket_view=True)
optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class=torch.optim.Adam, lr=0.01)

for _ in range(4):
    x = torch.randn(10, 16).to(gpu)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), x.flip(1)).backward()
    optimizer.step()

optimizer.consolidate_state_dict(to=0)
if dist.get_rank() == 0:
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, "zero.pt")
dist.destroy_process_group()
