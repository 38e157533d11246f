"""Accumulate three micro-batches per step and synchronize only on the last."""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

ACCUM = 3

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
dist.init_process_group("nccl")
torch.manual_seed(0)

dataset = TensorDataset(torch.randn(48, 10), torch.randint(0, 4, (48,)))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=4, sampler=sampler, pin_memory=True)
model = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 4)).cuda()
model = DDP(model, device_ids=[local_rank])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader, 1):
        x, y = x.cuda(non_blocking=True), y.cuda(non_blocking=True)
        boundary = i % ACCUM == 0
        with nullcontext() if boundary else model.no_sync():
            (F.cross_entropy(model(x), y) / ACCUM).backward()
        if boundary:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)

dist.destroy_process_group()
