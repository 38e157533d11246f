"""Alternate discriminator and generator updates, each with its own DDP wrapper."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.LeakyReLU(0.2), nn.Linear(16, outputs))


gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.manual_seed(999 + dist.get_rank())
generator = DDP(mlp(4, 2).cuda(), device_ids=[gpu])
critic = DDP(mlp(2, 1).cuda(), device_ids=[gpu])
opt_g = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(critic.parameters(), lr=2e-4, betas=(0.5, 0.999))

for step in range(4):
    real = 2 + 0.5 * torch.randn(16, 2, device="cuda")
    fake = generator(torch.randn(16, 4, device="cuda"))

    opt_d.zero_grad()
    real_loss = F.softplus(-critic(real)).mean()
    real_loss.backward()
    fake_loss = F.softplus(critic(fake.detach())).mean()
    fake_loss.backward()
    opt_d.step()

    opt_g.zero_grad()
    g_loss = F.softplus(-critic(fake)).mean()
    g_loss.backward()
    opt_g.step()
    if dist.get_rank() == 0:
        print(f"{step}: local D {(real_loss + fake_loss).item():.3f}, G {g_loss.item():.3f}")

dist.destroy_process_group()
