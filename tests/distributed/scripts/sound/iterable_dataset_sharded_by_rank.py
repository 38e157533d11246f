"""Stream records sharded by rank and stop together when any rank runs out."""

import os
from itertools import islice

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset


class Records(IterableDataset):
    def __init__(self, rank, world):
        self.rank, self.world = rank, world

    def __iter__(self):
        rng = torch.Generator().manual_seed(11)
        stream = (torch.randn(6, generator=rng) for _ in range(39))
        for x in islice(stream, self.rank, None, self.world):
            yield {"x": x, "label": (x.sum() > 0).float()}


gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
records = Records(dist.get_rank(), dist.get_world_size())
batches = iter(DataLoader(records, batch_size=4, drop_last=True))
model = DDP(nn.Linear(6, 1).cuda(), device_ids=[gpu])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
criterion = nn.BCEWithLogitsLoss()

while True:
    batch = next(batches, None)
    has_data = torch.tensor(int(batch is not None), device="cuda")
    dist.all_reduce(has_data, op=dist.ReduceOp.MIN)
    if not has_data.item():
        break
    optimizer.zero_grad()
    criterion(model(batch["x"].cuda()).squeeze(1), batch["label"].cuda()).backward()
    optimizer.step()

dist.destroy_process_group()
