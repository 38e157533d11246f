"""Ways to notice that ranks have drifted apart, and to keep them together."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel


# %% silent-drift/in-sync
def assert_in_sync(model: nn.Module) -> None:
    """Raises on every rank unless all hold exactly the same parameters. Every rank must call it."""
    differing = []
    for name, parameter in model.named_parameters():
        first = parameter.detach().clone()
        dist.broadcast(first, src=0)
        differs = (first != parameter).any().int()
        dist.all_reduce(differs)
        if differs:
            differing.append(name)
    if differing:
        raise AssertionError(f"The ranks differ in {', '.join(differing)}")


# %% silent-drift/thaw
def fine_tune(model: Any, batches: Any, frozen_steps: int) -> None:
    model.backbone.requires_grad_(False)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    for step, (x, y) in enumerate(batches):
        if step == frozen_steps:
            model.backbone.requires_grad_(True)
            wrapped = DistributedDataParallel(model)  # the old wrapper goes, and its hooks with it
        optimizer.zero_grad()
        F.mse_loss(wrapped(x), y).backward()
        optimizer.step()


# %% silent-drift/branches
def train_tasks(model: nn.Module, batches: Any) -> None:
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y, task in batches:
        optimizer.zero_grad()
        F.mse_loss(wrapped(x, task), y).backward()
        optimizer.step()


# %% silent-drift/scheduler
def end_of_epoch(scheduler: Any, losses: Tensor) -> None:
    totals = torch.stack([losses.sum(), losses.new_tensor(len(losses))])
    dist.all_reduce(totals)
    scheduler.step((totals[0] / totals[1]).item())


# %% silent-drift/maml
def meta_backward(model: nn.Module, support: Any, query: Any) -> None:
    """DDP cannot follow `autograd.grad`, so the meta-gradient is averaged by hand."""
    slow = dict(model.named_parameters())
    inner = F.mse_loss(model(support[0]), support[1])
    grads = torch.autograd.grad(inner, list(slow.values()), create_graph=True)
    fast = {name: slow[name] - 0.1 * g for name, g in zip(slow, grads, strict=True)}
    F.mse_loss(functional_call(model, fast, (query[0],)), query[1]).backward()
    for parameter in slow.values():
        dist.all_reduce(parameter.grad, op=dist.ReduceOp.AVG)
