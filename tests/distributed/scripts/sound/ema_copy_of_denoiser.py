"""Keep an exponential moving average of a denoiser and sample from it on rank 0."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("nccl")
rank, gpu = dist.get_rank(), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
torch.manual_seed(42 * dist.get_world_size() + rank)

net = nn.Sequential(nn.Linear(5, 32), nn.SiLU(), nn.Dropout(0.1), nn.Linear(32, 4)).to(gpu)
model = DDP(net, device_ids=[gpu])
# Copy after wrapping, once the weights have been broadcast.
ema = copy.deepcopy(model.module).eval().requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)

for _ in range(6):
    clean = torch.randn(8, 4, device=gpu).sign()
    noise, t = torch.randn_like(clean), torch.rand(8, 1, device=gpu)
    prediction = model(torch.cat([(1 - t) * clean + t * noise, t], dim=1))
    optimizer.zero_grad()
    (prediction - noise).square().mean().backward()
    optimizer.step()
    with torch.no_grad():
        for average, current in zip(ema.parameters(), net.parameters(), strict=True):
            average.lerp_(current, 0.01)

if rank == 0:
    with torch.inference_mode():
        print(ema(torch.ones(1, 5, device=gpu)).cpu().tolist())
    torch.save({"model": net.state_dict(), "ema": ema.state_dict()}, "denoiser.pt")
dist.barrier()
dist.destroy_process_group()
