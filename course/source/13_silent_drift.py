# %% [markdown]
# # 13 · Silent drift
#
# In lesson 03 you froze a backbone and thawed it later. That code now moves to DDP. Nothing raises,
# nothing hangs, and the loss falls. But the saved model is worse than the one from a single GPU.
#
# **You will be able to** prove that the ranks hold one model, and repair four common ways in which
# they stop doing so.

# %% role="setup"
import dp_lessons

# %% role="setup"
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel

dp_lessons.use_gpus(2)

# %% role="setup" listing=true
from dp_lessons.lessons._jobs import join
from dp_lessons.lessons.keyerror_on_replicate import TwoPart

# %% [markdown]
# ## The symptom
#
# **Predict:** the backbone is thawed after 4 steps. Which layers differ between the ranks at the
# end?


# %%
def thaws_late(model, batches, frozen_steps):
    model.backbone.requires_grad_(False)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step, (x, y) in enumerate(batches):
        if step == frozen_steps:
            model.backbone.requires_grad_(True)
        optimizer.zero_grad()
        F.mse_loss(wrapped(x), y).backward()
        optimizer.step()


def job(train):
    torch.manual_seed(join())
    batches = [(x, x[:, :1] - x[:, 1:2]) for x in torch.randn(12, 8, 3).cuda()]
    model = TwoPart(3).cuda()
    train(model, batches, frozen_steps=4)
    return {name: round(layer.weight.sum().item(), 4) for name, layer in model.named_children()}


dp_lessons.launch(job, 2, thaws_late)

# %% [markdown]
# ## Look inside
#
# Under the lanes is the gap between the ranks' copies, for each layer and step.

# %%
dp_lessons.trace_ranks(job, 2, thaws_late)

# %% [markdown]
# DDP puts its hooks, once, on the parameters that need gradients **when the wrapper is built**. The
# thawed backbone has none, so each rank trains it on its own data. You then save rank 0's, which
# has seen half of the data, under a head that was fitted to two different backbones.
#
# DDP never compares weights, so you have to. Ranks that have not drifted are equal to the last bit,
# because they apply the same arithmetic to the same numbers.

# %% [markdown] task="silent-drift/in-sync"
# Your functions run in every rank, with the group joined and their arguments on the rank's GPU.
#
# Raise `AssertionError` **on every rank** if any parameter, frozen or not, differs between any two
# ranks, even in one last digit or only in the order of its rows. Otherwise raise nothing. Ignore
# buffers, which may differ between steps, and do not change the model.


# %% answer="silent-drift/in-sync"
def assert_in_sync(model):
    raise NotImplementedError


# %% reference="silent-drift/in-sync" listing=true
from dp_lessons.fixes.silent_drift import assert_in_sync


# %% wrong="silent-drift/in-sync" about="sums" mistake="misses a drift" edits="reference"
{"(first != parameter).any().int()": "(first.sum() != parameter.sum()).int()"}


# %% wrong="silent-drift/in-sync" about="each for itself" mistake="not on every rank" edits="reference"
{"dist.all_reduce(differs)": "pass"}


# %% wrong="silent-drift/in-sync" about="no copy" mistake="changes the model" edits="reference"
{".detach().clone()": ".detach()"}


# %% wrong="silent-drift/in-sync" about="buffers too" mistake="false alarm" edits="reference"
{"named_parameters()": "state_dict().items()"}


# %% right="silent-drift/in-sync" about="the largest and the smallest"
def assert_in_sync(model):
    low = torch.cat([p.detach().flatten() for p in model.parameters()])
    high = low.clone()
    dist.all_reduce(low, dist.ReduceOp.MIN)
    dist.all_reduce(high, dist.ReduceOp.MAX)
    assert torch.equal(low, high)


# %% [markdown] task="silent-drift/thaw"
# Repair the loop. The backbone must stay exactly as it is for `frozen_steps` steps and train from
# then on, and every rank must end where one GPU would with all the ranks' batches. Keep the
# optimizer's settings, and the head's momentum. `model` is not yet wrapped.


# %% answer="silent-drift/thaw"
def fine_tune(model, batches, frozen_steps):
    model.backbone.requires_grad_(False)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    for step, (x, y) in enumerate(batches):
        if step == frozen_steps:
            model.backbone.requires_grad_(True)
        optimizer.zero_grad()
        F.mse_loss(wrapped(x), y).backward()
        optimizer.step()


# %% reference="silent-drift/thaw"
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


# %% wrong="silent-drift/thaw" about="find_unused_parameters" mistake="thawed behind DDP's back" edits="starter"
{"Parallel(model)": "Parallel(model, find_unused_parameters=True)"}


# %% wrong="silent-drift/thaw" about="a new optimizer too" mistake="trains differently" edits="reference"
{
    "            wrapped = DistributedDataParallel(model)": (
        "            optimizer.state.clear()\n            wrapped = DistributedDataParallel(model)"
    )
}


# %% right="silent-drift/thaw" about="drops the gradients" edits="starter"
{
    "    model.backbone.requires_grad_(False)\n": "",
    "        optimizer.step()": (
        "        if step < frozen_steps:\n"
        "            model.backbone.zero_grad()\n"
        "        optimizer.step()"
    ),
}


# %% [markdown]
# The same picture, for *your* `fine_tune`:

# %%
dp_lessons.trace_ranks(job, 2, fine_tune)

# %% [markdown]
# ## A hook that never fires
#
# The reverse is a parameter that has a hook and gets no gradient.

# %% role="setup" listing=true
from dp_lessons.lessons.silent_drift import TwoHeads

# %% [markdown]
# **Predict:** only head 0 is used. Does the first step fail, or the second?


# %%
def one_head():
    join()
    wrapped = DistributedDataParallel(TwoHeads(3).cuda())
    for _ in range(2):
        wrapped(torch.randn(4, 3).cuda(), 0).sum().backward()


with dp_lessons.expect_error(RuntimeError):
    dp_lessons.launch(one_head, 2)

# %% [markdown]
# The second. A bucket is sent when all its gradients have arrived, so in the first step nothing was
# averaged, and DDP notices only at the next `forward`. If a parameter is *never* used, remove it or
# freeze it before wrapping. If it is used *sometimes*, DDP can search each step's graph for the
# missing ones, which costs some time.

# %% [markdown] task="silent-drift/branches"
# `model` is a `TwoHeads`. In one step the ranks may have the same task or different ones. Make each
# step follow the mean of the ranks' losses.


# %% answer="silent-drift/branches"
def train_tasks(model, batches):
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y, task in batches:
        optimizer.zero_grad()
        F.mse_loss(wrapped(x, task), y).backward()
        optimizer.step()


# %% reference="silent-drift/branches"
def train_tasks(model: nn.Module, batches: Any) -> None:
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y, task in batches:
        optimizer.zero_grad()
        F.mse_loss(wrapped(x, task), y).backward()
        optimizer.step()


# %% wrong="silent-drift/branches" about="past the wrapper" mistake="ranks drift apart" edits="reference"
{"wrapped(x": "model(x"}


# %% wrong="silent-drift/branches" about="one head" edits="reference"
{"(x, task)": "(x, 0)"}


# %% right="silent-drift/branches" about="by hand" edits="starter"
{
    "wrapped(x": "model(x",
    "\n        optimizer.step()": (
        "\n"
        "        for p in model.parameters():\n"
        "            if p.requires_grad:\n"
        "                p.grad = torch.zeros_like(p) if p.grad is None else p.grad\n"
        "                dist.all_reduce(p.grad, dist.ReduceOp.AVG)\n"
        "        optimizer.step()"
    ),
}


# %% [markdown]
# ## Equal gradients, different steps
#
# Each rank has its own optimizer and its own scheduler. **Predict:** `ReduceLROnPlateau` lowers the
# learning rate when a metric stops improving. What if each rank gives it its own validation loss?


# %%
def local_metric():
    rank = join()
    model = DistributedDataParallel(nn.Linear(3, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for validation_loss in [(0.9, 0.9), (0.8, 0.91), (0.7, 0.8)]:
        optimizer.zero_grad()
        model(torch.ones(4, 3).cuda()).mean().backward()
        optimizer.step()
        scheduler.step(validation_loss[rank])


dp_lessons.diagnose_ranks(local_metric, 2)

# %% [markdown] task="silent-drift/scheduler"
# `losses` holds the loss of each validation item on this rank, and the ranks have different numbers
# of items. Step every rank's scheduler once, with the mean over all items.


# %% answer="silent-drift/scheduler"
def end_of_epoch(scheduler, losses):
    scheduler.step(losses.mean().item())


# %% reference="silent-drift/scheduler"
def end_of_epoch(scheduler: Any, losses: Tensor) -> None:
    totals = torch.stack([losses.sum(), losses.new_tensor(len(losses))])
    dist.all_reduce(totals)
    scheduler.step((totals[0] / totals[1]).item())


# %% wrong="silent-drift/scheduler" about="averaged means" mistake="mean of means" edits="reference"
{"losses.sum(), losses.new_tensor(len(losses))": "losses.mean(), losses.new_ones(())"}


# %% wrong="silent-drift/scheduler" about="on rank 0" mistake="not on every rank" edits="reference"
{"    scheduler.step": "    if dist.get_rank() == 0: scheduler.step"}


# %% right="silent-drift/scheduler" about="gathers the losses"
def end_of_epoch(scheduler, losses):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, losses.tolist())
    scheduler.step(torch.tensor(sum(parts, [])).mean())


# %% [markdown]
# ## What became of MAML
#
# This section needs [lesson 05](05_tensor_vs_parameter.ipynb). Its error is gone under DDP: your
# module is itself, and `weight.fast` stays. But MAML takes its inner step with
# `torch.autograd.grad`, which returns gradients and never puts them in `.grad`. DDP's hooks do not
# see them, and its documentation says that it does not support this. The inner step *should* stay
# local, since each rank adapts to its own task. Only the outer gradient is to be averaged.

# %% [markdown] task="silent-drift/maml"
# Each rank has its own task, as `(x, y)` pairs, and an equal copy of `model` with no gradients yet.
# Leave in every `.grad` the mean over the ranks of the exact, second-order meta-gradient. You need
# not use DDP.


# %% answer="silent-drift/maml"
def meta_backward(model, support, query):
    wrapped = DistributedDataParallel(model)
    slow = dict(wrapped.module.named_parameters())
    inner = F.mse_loss(model(support[0]), support[1])
    grads = torch.autograd.grad(inner, list(slow.values()), create_graph=True)
    fast = {name: slow[name] - 0.1 * g for name, g in zip(slow, grads, strict=True)}
    F.mse_loss(functional_call(model, fast, (query[0],)), query[1]).backward()


# %% reference="silent-drift/maml"
def meta_backward(model: nn.Module, support: Any, query: Any) -> None:
    """DDP cannot follow `autograd.grad`, so the meta-gradient is averaged by hand."""
    slow = dict(model.named_parameters())
    inner = F.mse_loss(model(support[0]), support[1])
    grads = torch.autograd.grad(inner, list(slow.values()), create_graph=True)
    fast = {name: slow[name] - 0.1 * g for name, g in zip(slow, grads, strict=True)}
    F.mse_loss(functional_call(model, fast, (query[0],)), query[1]).backward()
    for parameter in slow.values():
        dist.all_reduce(parameter.grad, op=dist.ReduceOp.AVG)


# %% wrong="silent-drift/maml" about="the sum" mistake="sums" edits="reference"
{", op=dist.ReduceOp.AVG": ""}


# %% wrong="silent-drift/maml" about="first order" mistake="first order" edits="reference"
{", create_graph=True": ""}


# %% right="silent-drift/maml" about="divides first" edits="reference"
{
    "dist.all_reduce(parameter.grad, op=dist.ReduceOp.AVG)": (
        "dist.all_reduce(parameter.grad.div_(dist.get_world_size()))"
    )
}


# %% [markdown]
# ## Remember
#
# The ranks stay equal only while **every gradient is averaged** and **every optimizer takes the
# same step**. Wrap again after changing what is trained, reduce a metric before you act on it, and
# call `assert_in_sync` now and then in every job that you care about.
#
# ## Sources
#
# - `help(DistributedDataParallel)`: the warnings on changing parameters after wrapping and on
#   `torch.autograd.grad`, and `find_unused_parameters`.
# - Further reading: `_build_parameters_for_reducer` in `torch/nn/parallel/distributed.py`.
#
# Next: [14 · The wrong average](14_the_wrong_average.ipynb)
