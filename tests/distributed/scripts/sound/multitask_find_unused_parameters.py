"""Each rank trains one of three task heads per step, so the others go unused."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

TASKS = {"topic": 4, "sentiment": 2, "language": 3}


class MultiTask(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        self.heads = nn.ModuleDict({task: nn.Linear(16, n) for task, n in TASKS.items()})

    def forward(self, x, task, labels):
        logits = self.heads[task](self.trunk(x))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits.detach()}


gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
model = DDP(MultiTask().cuda(), device_ids=[gpu], find_unused_parameters=True)
optimizer = torch.optim.AdamW(
    [
        {"params": model.module.trunk.parameters(), "lr": 1e-3},
        {"params": model.module.heads.parameters(), "lr": 1e-2},
    ]
)

for step in range(6):
    task = list(TASKS)[(step + dist.get_rank()) % len(TASKS)]
    x = torch.randn(8, 8, device="cuda")
    model(x, task=task, labels=x[:, : TASKS[task]].argmax(1))["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
