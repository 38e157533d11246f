"""Fine-tune a low-rank adapter and a head on a frozen backbone."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(12, 16), nn.BatchNorm1d(16), nn.ReLU())
        self.backbone.requires_grad_(False)
        self.down = nn.Linear(12, 2, bias=False)
        self.up = nn.Linear(2, 16, bias=False)
        nn.init.zeros_(self.up.weight)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.backbone(x) + self.up(self.down(x)))


gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
model = DDP(Adapted().to(gpu), device_ids=[gpu])
trainable = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
optimizer = torch.optim.AdamW(trainable.values(), lr=5e-3)
model.train()
model.module.backbone.eval()  # Keep the normalization statistics frozen too.

for _ in range(5):
    x = torch.randn(8, 12, device=gpu)
    nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
    optimizer.step()
    model.zero_grad()

if dist.get_rank() == 0:
    torch.save({name: p.detach().cpu() for name, p in trainable.items()}, "adapter.pt")
dist.destroy_process_group()
