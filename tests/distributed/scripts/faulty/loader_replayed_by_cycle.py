"""itertools.cycle replays the first epoch's batches, so set_epoch has no effect."""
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

torch.manual_seed(0)
features = torch.randn(48, 8)
dataset = TensorDataset(features, features.sum(1, keepdim=True))
sampler = DistributedSampler(dataset, shuffle=True)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(nn.Linear(8, 1).to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
batches = itertools.chain.from_iterable(itertools.repeat(loader))
if not FIXED:
    batches = itertools.cycle(loader)

for step in range(3 * len(loader)):
    if step % len(loader) == 0:
        sampler.set_epoch(step // len(loader))
    x, y = next(batches)
    optimizer.zero_grad()
    F.mse_loss(model(x.to(device)), y.to(device)).backward()
    optimizer.step()
dist.destroy_process_group()
