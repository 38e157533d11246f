"""The barrier comes before rank 0 writes the statistics that every rank reads."""
# Finding: file-race

import json
import os
import pathlib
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
features = 3 * torch.randn(64, 8) + 5
dataset = TensorDataset(features, features[:, :1])
model = DDP(nn.Linear(8, 1).to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def statistics(path):
    if not FIXED:
        dist.barrier()
    if rank == 0:
        path.write_text(json.dumps([features.mean().item(), features.std().item()]))
    if FIXED:
        dist.barrier()
    return json.loads(path.read_text())


mean, std = statistics(pathlib.Path("statistics.json"))
for x, y in DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset)):
    optimizer.zero_grad()
    F.mse_loss(model((x.to(device) - mean) / std), y.to(device)).backward()
    optimizer.step()
dist.destroy_process_group()
