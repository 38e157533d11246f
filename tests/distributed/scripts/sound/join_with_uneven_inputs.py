"""Ranks hold different numbers of batches and finish under Join."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
dist.init_process_group("nccl")
torch.manual_seed(100 + rank)

batches = [torch.randn(6, 5) for _ in range(3 + 2 * rank)]
model = DDP(nn.Linear(5, 1).cuda(), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

with Join([model]):
    for batch in batches:
        x = batch.cuda()
        optimizer.zero_grad()
        nn.functional.smooth_l1_loss(model(x), x.mean(1, keepdim=True)).backward()
        optimizer.step()

print(f"rank {rank} ran {len(batches)} batches")
if rank == 0:
    torch.save(model.module.state_dict(), "joined.pt")
dist.destroy_process_group()
