"""Take local steps and average the weights after every second one."""

import os

import torch
import torch.distributed as dist
from torch import nn

PERIOD = 2

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
model = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 1)).cuda()
for tensor in model.state_dict().values():
    dist.broadcast(tensor, src=0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for step in range(1, 7):
    x = torch.randn(8, 6, device="cuda")
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), x[:, :1] * x[:, 1:2]).backward()
    optimizer.step()
    if step % PERIOD == 0:
        with torch.no_grad():
            for param in model.parameters():
                dist.all_reduce(param)
                param /= dist.get_world_size()

if dist.get_rank() == 0:
    torch.save(model.state_dict(), "averaged.pt")
dist.destroy_process_group()
