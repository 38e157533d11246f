"""An endless loader restarts the sampler without advancing its epoch."""
# Finding: same-order

import itertools
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()


def endless(loader):
    for epoch in itertools.count():
        if FIXED:
            loader.sampler.set_epoch(epoch)
        yield from loader


torch.manual_seed(0)
features = torch.randn(48, 8)
dataset = TensorDataset(features, features.sum(1, keepdim=True))
loader = DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset, shuffle=True))
model = DDP(nn.Linear(8, 1).to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for x, y in itertools.islice(endless(loader), 9):
    optimizer.zero_grad()
    F.mse_loss(model(x.to(device)), y.to(device)).backward()
    optimizer.step()
dist.destroy_process_group()
