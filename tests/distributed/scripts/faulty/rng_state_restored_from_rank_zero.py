"""Every rank restores rank 0's generator state, and then draws the same diffusion noise."""
# Finding: same-noise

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
dataset = TensorDataset(torch.randn(48, 8))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
model = DDP(nn.Linear(8, 8).to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.manual_seed(1 + rank)


def train(epoch):
    sampler.set_epoch(epoch)
    for (clean,) in loader:
        clean = clean.to(device)
        noise = torch.randn_like(clean)
        optimizer.zero_grad()
        F.mse_loss(model(0.8 * clean + 0.6 * noise), noise).backward()
        optimizer.step()


train(0)
path = f"rng_{rank}.pt" if FIXED else "rng.pt"
if rank == 0 or FIXED:
    torch.save({"cpu": torch.get_rng_state(), "cuda": torch.cuda.get_rng_state()}, path)
dist.barrier()

state = torch.load(path)
torch.set_rng_state(state["cpu"])
torch.cuda.set_rng_state(state["cuda"])
train(1)
dist.destroy_process_group()
