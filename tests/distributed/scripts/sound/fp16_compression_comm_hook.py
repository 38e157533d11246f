"""Compress gradients to float16 in a communication hook that also counts elements."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP


def counting_hook(stats, bucket):
    stats["elements"] += bucket.buffer().numel()
    return fp16_compress_hook(dist.group.WORLD, bucket)


gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
net = nn.Sequential(nn.Linear(12, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 2))
model = DDP(net.cuda(), device_ids=[gpu], bucket_cap_mb=1)
stats = {"elements": 0}
model.register_comm_hook(stats, counting_hook)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=8)

for _ in range(8):
    x = torch.randn(16, 12, device="cuda")
    optimizer.zero_grad(set_to_none=False)
    nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
    optimizer.step()
    scheduler.step()

if dist.get_rank() == 0:
    print(f"reduced {stats['elements']} gradient elements")
dist.destroy_process_group()
