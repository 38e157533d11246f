"""Train two towers against negatives from all ranks, with gradients through the gather."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel as DDP

BATCH = 6


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Linear(10, 8), nn.Linear(10, 8)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, image, text):
        return F.normalize(self.image(image)), F.normalize(self.text(text)), self.log_scale.exp()


gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
model = DDP(Towers().cuda(), device_ids=[gpu])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
labels = torch.arange(BATCH, device="cuda") + BATCH * dist.get_rank()

for _ in range(4):
    x = torch.randn(BATCH, 10, device="cuda")
    image, text, scale = model(x, x + 0.1 * torch.randn_like(x))
    all_images, all_texts = torch.cat(all_gather(image)), torch.cat(all_gather(text))
    image_loss = F.cross_entropy(scale * image @ all_texts.T, labels)
    text_loss = F.cross_entropy(scale * text @ all_images.T, labels)
    optimizer.zero_grad()
    ((image_loss + text_loss) / 2).backward()
    optimizer.step()
    with torch.no_grad():
        model.module.log_scale.clamp_(0, 4.6)

dist.destroy_process_group()
