"""Draw the pictures in docs/images from real traces: `python tools/readme_picture.py`."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import dp_lessons

IMAGES = Path(__file__).parent.parent / "docs" / "images"


class MyNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.running_mean = 0.9 * self.running_mean + 0.1 * x.mean(0)
        return x - self.running_mean


def train() -> None:
    torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).cuda()
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        model(torch.randn(8, 3).cuda()).square().mean().backward()
        optimizer.step()
    if rank == 0:
        model(torch.randn(8, 3).cuda())
    dist.barrier()


def main() -> None:
    torch.manual_seed(0)
    with dp_lessons.simulated_gpus(2):
        trace = dp_lessons.trace(nn.DataParallel(MyNorm().cuda()), (5 + torch.randn(8, 3)).cuda())
        ranks = dp_lessons.trace_ranks(train, 2)
    (IMAGES / "lost-buffers.png").write_bytes(trace._repr_png_()[0])
    (IMAGES / "the-hang.png").write_bytes(ranks._repr_png_()[0])


if __name__ == "__main__":
    main()
