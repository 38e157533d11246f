"""Validate the unwrapped model on rank 0 and broadcast the decision to stop."""

import os
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
rank = dist.get_rank()
name = [f"run_{uuid.uuid4().hex[:6]}" if rank == 0 else None]
dist.broadcast_object_list(name, src=0)
run_dir = Path(name[0])
run_dir.mkdir(exist_ok=True)

torch.manual_seed(rank)
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)).cuda()
model = DDP(net, device_ids=[gpu])
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
held_out = torch.randn(20, 4, device="cuda") if rank == 0 else None
best = float("inf")

for _ in range(4):
    model.train()
    for x in torch.randn(2, 8, 4, device="cuda"):
        optimizer.zero_grad()
        nn.functional.l1_loss(model(x), x[:, :1]).backward()
        optimizer.step()
    stop = torch.zeros(1, device="cuda")
    if rank == 0:
        net.eval()
        with torch.no_grad():
            error = nn.functional.l1_loss(net(held_out), held_out[:, :1]).item()
        if error < best - 0.1:
            best = error
            torch.save(net.state_dict(), run_dir / "best.pt")
        else:
            stop.fill_(1)
    dist.broadcast(stop, src=0)
    if stop.item():
        break

torch.save(torch.get_rng_state(), run_dir / f"rng_{rank}.pt")
dist.destroy_process_group()
