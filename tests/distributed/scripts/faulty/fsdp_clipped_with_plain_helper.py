"""nn.utils.clip_grad_norm_ sees only this rank's shard of FSDP's gradients."""
# Finding: local-clipping

import functools
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

FIXED = "--fixed" in sys.argv
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
model = FSDP(net, device_id=device, use_orig_params=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
plain_clip = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()))
clip = model.clip_grad_norm_ if FIXED else plain_clip
torch.manual_seed(1 + rank)

for _ in range(4):
    x = torch.randn(16, 8, device=device)
    optimizer.zero_grad()
    F.mse_loss(model(x), 5 * x[:, :2]).backward()
    clip(max_norm=0.5)
    optimizer.step()
dist.destroy_process_group()
