"""Each item once, each rank its own noise, and a restart that changes nothing."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from dp_lessons.lessons.data_seeds_and_resume import Training


# %% data-seeds-and-resume/score
@torch.no_grad()
def score(model: nn.Module, dataset: Any) -> float:
    mine = range(dist.get_rank(), len(dataset), dist.get_world_size())
    totals = torch.zeros(2, device="cuda")
    for x, y in DataLoader(dataset, batch_size=4, sampler=mine):
        totals[0] += (model(x.cuda()).argmax(1) == y.cuda()).sum()
        totals[1] += len(y)
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


# %% data-seeds-and-resume/stream
class Stream(IterableDataset):
    def __init__(self, read: Callable[[], Iterator[Any]]) -> None:
        self.read = read
        # Asked here, because a spawned worker is in no process group.
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        reader = worker * self.ranks + self.rank
        return itertools.islice(self.read(), reader, None, self.ranks * workers)


# %% data-seeds-and-resume/seeds
def seeded(make: Callable[[], nn.Module], seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = make()
    torch.manual_seed(seed + 1 + dist.get_rank())
    return model


# %% data-seeds-and-resume/resume
class Resumable(Training):
    def save(self, path: Any) -> None:
        generators = [None] * dist.get_world_size()
        dist.all_gather_object(generators, torch.cuda.get_rng_state())
        if dist.get_rank() == 0:
            state = {
                "model": self.model.module.state_dict(),
                "optimizer": self.optimizer.state_dict(),
                "steps_done": self.steps_done,
                "generators": generators,
            }
            torch.save(state, f"{path}.partial")
            os.replace(f"{path}.partial", path)
        dist.barrier()

    def load(self, path: Any) -> None:
        state = torch.load(path, map_location="cpu")
        self.model.module.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.steps_done = state["steps_done"]
        for _ in range(self.steps_done):
            next(self.batches)
        torch.cuda.set_rng_state(state["generators"][dist.get_rank()])
