"""The auxiliary head runs in every forward pass, but joins the loss only after warm-up."""
# Finding: unused-under-ddp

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


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.aux = nn.Linear(8, 16), nn.Linear(16, 1), nn.Linear(16, 8)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return {"prediction": self.head(hidden), "reconstruction": self.aux(hidden)}


torch.manual_seed(0)
model = DDP(Net().to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.manual_seed(1 + rank)

for step in range(4):
    x = torch.randn(16, 8, device=device)
    out = model(x)
    loss = F.mse_loss(out["prediction"], x[:, :1])
    aux_weight = 0.1 if step >= 2 else 0.0
    if aux_weight or FIXED:
        loss = loss + aux_weight * F.mse_loss(out["reconstruction"], x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
