"""Train for one epoch, then rebuild everything and resume from the snapshot."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SNAPSHOT = Path("snapshot.pt")


def train(dataset, gpu, until):
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)).to(gpu)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
    parts = {"model": net, "optimizer": optimizer, "scheduler": scheduler}
    start = 0
    if SNAPSHOT.exists():
        state = torch.load(SNAPSHOT, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(state[name])
        start = state["epoch"] + 1
    model = DDP(net, device_ids=[gpu])
    sampler = DistributedSampler(dataset, seed=7)
    for epoch in range(start, until):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(dataset, batch_size=8, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(gpu)), y.to(gpu)).backward()
            optimizer.step()
        scheduler.step()
        if dist.get_rank() == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**state, "epoch": epoch}, "snapshot.tmp")
            os.replace("snapshot.tmp", SNAPSHOT)
        dist.barrier()


if __name__ == "__main__":
    gpu = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl")
    torch.manual_seed(3)
    data = TensorDataset(torch.randn(32, 8), torch.randint(3, (32,)))
    train(data, gpu, until=1)
    train(data, gpu, until=3)
    dist.destroy_process_group()
