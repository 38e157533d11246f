"""Each rank takes its slice of its own permutation, so the slices overlap."""
# Finding: same-samples

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Subset, TensorDataset

FIXED = "--fixed" in sys.argv
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
features = torch.randn(64, 8)
dataset = TensorDataset(features, features.sum(1, keepdim=True))
model = DDP(nn.Linear(8, 1).to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.manual_seed(1 + rank)


def shard(epoch):
    generator = torch.Generator().manual_seed(epoch) if FIXED else None
    order = torch.randperm(len(dataset), generator=generator)
    return Subset(dataset, order[rank::world].tolist())


for epoch in range(2):
    for x, y in DataLoader(shard(epoch), batch_size=8):
        optimizer.zero_grad()
        F.mse_loss(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
dist.destroy_process_group()
