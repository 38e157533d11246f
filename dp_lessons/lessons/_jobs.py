"""What the lessons on many processes share."""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dp_lessons.exercises.trial import Trial

Batch = tuple[Tensor, Tensor]


def join() -> int:
    """Choose this rank's GPU, join the process group, and return the rank."""
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", device_id=gpu)
    return dist.get_rank()


def small_net(width: int = 3) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 1))


def batches_by_rank(t: Trial, counts: int | list[int], rows: int = 3) -> list[list[Batch]]:
    """For each rank, that many batches of its own."""
    counts = [counts] * t.gpus if isinstance(counts, int) else counts
    return [
        [(t.batch(rows, t.width) + rank, t.batch(rows, 1)) for _ in range(count)]
        for rank, count in enumerate(counts)
    ]


def on_gpu(batches: list[Batch]) -> list[Batch]:
    return [(x.cuda(), y.cuda()) for x, y in batches]


def concatenated(batches: tuple[Batch, ...] | list[Batch]) -> Batch:
    return torch.cat([x for x, _ in batches]), torch.cat([y for _, y in batches])


def mse(model: nn.Module, batch: Batch) -> Tensor:
    return nn.functional.mse_loss(model(batch[0]), batch[1])
