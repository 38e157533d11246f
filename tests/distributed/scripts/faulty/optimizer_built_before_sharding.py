"""The optimizer holds the parameters that fully_shard then replaces."""
# Finding: optimizer-disconnected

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


def make_optimizer(net):
    matrices = [p for p in net.parameters() if p.ndim > 1]
    vectors = [p for p in net.parameters() if p.ndim == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=0.01)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)).to(device)
optimizer = make_optimizer(model)
fully_shard(model[0])
fully_shard(model)
if FIXED:
    optimizer = make_optimizer(model)
torch.manual_seed(1 + rank)

for _ in range(4):
    x = torch.randn(16, 8, device=device)
    model.zero_grad()
    F.mse_loss(model(x), x[:, :2]).backward()
    optimizer.step()
dist.destroy_process_group()
