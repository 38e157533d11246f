"""The final's job, repaired, and a test of any data-parallel step against one device."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from dp_lessons.lessons.final import InheritedJob


# %% final/repair
class Job(InheritedJob):
    def start_epoch(self, epoch: int) -> None:
        if epoch == 1:
            self.net.embed.requires_grad_(True)
            self.model = DistributedDataParallel(self.net)

    def batches(self, data: Any, epoch: int) -> list[Tensor]:
        sampler: DistributedSampler = DistributedSampler(data)
        sampler.set_epoch(epoch)
        return [batch.cuda() for batch in DataLoader(data, 4, sampler=sampler)]

    def step(self, batch: Tensor) -> None:
        words = (batch[:, 1:] != -100).sum()
        dist.all_reduce(words)
        self.optimizer.zero_grad()
        for piece in batch.chunk(2):
            (self.loss(self.model, piece, "sum") * dist.get_world_size() / words).backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), self.max_norm)
        self.optimizer.step()

    @torch.no_grad()
    def validate(self, data: Any) -> float:
        mine = data[dist.get_rank() :: dist.get_world_size()].cuda()
        totals = torch.stack([self.loss(self.net, mine, "sum"), (mine[:, 1:] != -100).sum()])
        dist.all_reduce(totals)
        return (totals[0] / totals[1]).item()


# %% final/regression-test
def test_step(step: Callable[..., None]) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).cuda()
    twin = copy.deepcopy(model)
    optimizer, twins_optimizer = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, twin))
    for rows in range(dist.get_world_size(), dist.get_world_size() + 5):
        x, y = torch.randn(rows, 3).cuda(), torch.randn(rows, 2).cuda()
        step(model, optimizer, x, y)
        twins_optimizer.zero_grad()
        F.mse_loss(twin(x), y).backward()
        twins_optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
