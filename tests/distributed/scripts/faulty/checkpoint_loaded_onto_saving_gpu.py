"""Loading without map_location puts every rank's copy of the checkpoint on GPU 0."""
# Finding: wrong-gpu

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
if rank == 0:
    torch.save({"model": net.state_dict()}, "pretrained.pt")
dist.barrier()

checkpoint = torch.load("pretrained.pt", map_location=device if FIXED else None)
net.load_state_dict(checkpoint["model"])
model = DDP(net, device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.manual_seed(1 + rank)

for _ in range(4):
    x = torch.randn(16, 8, device=device)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :1]).backward()
    optimizer.step()
dist.destroy_process_group()
