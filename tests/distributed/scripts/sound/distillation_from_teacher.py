"""Distil a frozen, unwrapped teacher that rank 0 prepares on disk."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

TEMPERATURE = 2.0

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}")
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(rank)
teacher = nn.Sequential(nn.Linear(10, 48), nn.ReLU(), nn.Dropout(0.2), nn.Linear(48, 5))

# Rank 0 goes first and fills the cache; the others then read it.
if rank != 0:
    dist.barrier()
if not os.path.exists("teacher.pt"):
    torch.save(teacher.state_dict(), "teacher.pt")
teacher.load_state_dict(torch.load("teacher.pt", weights_only=True))
if rank == 0:
    dist.barrier()

teacher.to(device).eval()
student = DDP(nn.Linear(10, 5).to(device), device_ids=[device])
optimizer = torch.optim.Adam(student.parameters(), lr=0.01)

for _ in range(5):
    x = torch.randn(12, 10, device=device)
    with torch.no_grad():
        targets = F.softmax(teacher(x) / TEMPERATURE, dim=1)
    log_probs = F.log_softmax(student(x) / TEMPERATURE, dim=1)
    loss = F.kl_div(log_probs, targets, reduction="batchmean") * TEMPERATURE**2
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

dist.destroy_process_group()
