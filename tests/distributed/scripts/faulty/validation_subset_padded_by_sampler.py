"""The sampler pads an odd-sized validation split, so one sample is scored twice."""
# Finding: miscounted-evaluation

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

FIXED = "--fixed" in sys.argv
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
features = torch.randn(69, 8)
dataset = TensorDataset(features, (features[:, 0] > 0).long())
train_set, val_set = Subset(dataset, range(48)), Subset(dataset, range(48, 69))
model = DDP(nn.Linear(8, 2).to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for x, y in DataLoader(train_set, batch_size=8, sampler=DistributedSampler(train_set)):
    optimizer.zero_grad()
    F.cross_entropy(model(x.to(device)), y.to(device)).backward()
    optimizer.step()


@torch.inference_mode()
def accuracy(net, data):
    sampler = range(rank, len(data), world) if FIXED else DistributedSampler(data, shuffle=False)
    counts = torch.zeros(2, device=device)
    for x, y in DataLoader(data, batch_size=4, sampler=sampler):
        counts[0] += (net(x.to(device)).argmax(1) == y.to(device)).sum()
        counts[1] += len(y)
    dist.all_reduce(counts)
    return (counts[0] / counts[1]).item()


print(f"accuracy {accuracy(model.module.eval(), val_set):.3f}")
dist.destroy_process_group()
