"""Build replicas from one seed and average a flat gradient by hand, without DDP."""

import os

import torch
import torch.distributed as dist
from torch import nn

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(1234)
model = nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 2)).cuda()
features = torch.randn(5, 16, 7)
optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)

for global_batch in features:
    x = global_batch[rank::world].cuda()
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), x[:, :2].sin()).backward()
    grads = [p.grad for p in model.parameters()]
    flat = torch.cat([g.flatten() for g in grads])
    dist.all_reduce(flat)
    flat /= world
    for grad, piece in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
        grad.copy_(piece.view_as(grad))
    optimizer.step()

dist.destroy_process_group()
