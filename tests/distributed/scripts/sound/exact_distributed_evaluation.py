"""Evaluate an odd-sized set without padding and feed the result to a plateau scheduler."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, random_split


@torch.no_grad()
def evaluate(net, dataset):
    net.eval()
    shard = Subset(dataset, range(dist.get_rank(), len(dataset), dist.get_world_size()))
    totals = torch.zeros(3, dtype=torch.float64, device="cuda")
    for x, y in DataLoader(shard, batch_size=4):
        logits, y = net(x.cuda()), y.cuda()
        totals[0] += F.cross_entropy(logits, y, reduction="sum")
        totals[1] += (logits.argmax(1) == y).sum()
        totals[2] += len(y)
    dist.all_reduce(totals)
    return (totals[:2] / totals[2]).tolist()


gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.manual_seed(0)
features = torch.randn(49, 5)
train_set, val_set = random_split(TensorDataset(features, features.argmax(1)), [32, 17])
sampler = DistributedSampler(train_set)
model = DDP(nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 5)).cuda(), device_ids=[gpu])
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3)

for epoch in range(3):
    model.train()
    sampler.set_epoch(epoch)
    for x, y in DataLoader(train_set, batch_size=8, sampler=sampler):
        optimizer.zero_grad()
        F.cross_entropy(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
    val_loss, accuracy = evaluate(model.module, val_set)
    scheduler.step(val_loss)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {val_loss:.3f}, accuracy {accuracy:.1%}")

dist.destroy_process_group()
