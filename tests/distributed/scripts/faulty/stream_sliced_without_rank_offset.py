"""The stream is strided by the world size, but every rank starts at record 0."""
# Finding: same-samples

import itertools
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

FIXED = "--fixed" in sys.argv
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()


class Records(IterableDataset):
    def read(self):
        generator = torch.Generator().manual_seed(7)
        for _ in range(64):
            x = torch.randn(8, generator=generator)
            yield x, x.sum(0, keepdim=True)

    def __iter__(self):
        return itertools.islice(self.read(), rank if FIXED else 0, None, world)


torch.manual_seed(0)
model = DDP(nn.Linear(8, 1).to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for x, y in DataLoader(Records(), batch_size=8):
    optimizer.zero_grad()
    F.mse_loss(model(x.to(device)), y.to(device)).backward()
    optimizer.step()
dist.destroy_process_group()
