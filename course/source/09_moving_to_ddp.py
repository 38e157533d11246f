# %% [markdown]
# # 09 · Moving to DDP
#
# Nearly every bug so far came from one design: a single process that rebuilds your model on every
# call. `DistributedDataParallel` does away with it. Each GPU gets its **own process**, called a
# *rank*, with an ordinary copy of the model that lasts. The ranks run the same script on different
# data, and average their gradients during `backward()`.
#
# | | DataParallel | DDP |
# |:--|:--|:--|
# | Runs in | One process, a thread for each GPU | A process for each GPU |
# | `self` in `forward` | A throwaway replica | Your module |
# | The batch is cut by | The wrapper | You |
# | Outputs are joined by | The wrapper | You, if at all |
# | Weights are copied | On every call | Once |
#
# **You will be able to** port a training loop to DDP, share out its data, report a metric for all
# ranks, and start it on one machine or several.

# %% role="setup"
import dp_lessons

# %% role="setup"
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

dp_lessons.use_gpus(2)

# %% [markdown]
# ## Two real processes
#
# Scripts are started with `torchrun`. From a notebook, `dp_lessons.launch(function, 2, *args)` does
# the same job: it runs the function in two processes and gives you a list of what they returned.
# The ranks talk through **NCCL**, NVIDIA's library for sending tensors between GPUs.
#
# Here rank 0 sees the input 1, and rank 1 sees 3. The gradient of `w * x` is `x`. **Predict:** what
# gradient does each rank end up with?


# %%
def one_step(use_wrapper):
    gpu = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(gpu)  # from here on, .cuda() means this rank's GPU
    dist.init_process_group("nccl")  # lets the ranks find each other

    model = nn.Linear(1, 1, bias=False).cuda()
    wrapped = DistributedDataParallel(model, device_ids=[gpu])
    x = torch.tensor([1.0 + 2 * dist.get_rank()]).cuda()
    (wrapped if use_wrapper else model)(x).backward()

    dist.destroy_process_group()
    return f"process {os.getpid()} on {x.device}: gradient {model.weight.grad.item()}"


dp_lessons.launch(one_step, 2, True)

# %% [markdown]
# Both have the mean, so both take the same step and stay identical. And it is the right step. Say
# that `n` ranks have `m` rows each, and that each rank's loss is the mean over its own rows:
#
# ```
# mean of the ranks' losses = (1/n) * sum over ranks of (1/m) * (sum over its rows)
#                           = (sum over all rows) / (n * m)
# ```
#
# That is the loss of the whole batch, and the gradient of a mean is the mean of the gradients. Note
# what we needed: **equally many rows** on each rank.
#
# `trace_ranks` draws such a run. Each rank has a lane, time runs downwards, and a bar across the
# lanes is a call that the ranks make together.

# %%
dp_lessons.trace_ranks(one_step, 2, True)

# %% [markdown]
# **Predict:** and if we call the model instead of the wrapper?

# %%
dp_lessons.launch(one_step, 2, False)

# %% [markdown]
# No error, and two models that drift apart. DDP has quiet failures of its own.

# %% [markdown] task="moving-to-ddp/port"
# Port this loop. `train` runs in every rank, each with its own copy of the same `model` and the
# same `batches`, all on the CPU. Join the process group, and train `model` in place on this rank's
# GPU, using this rank's equal share of each batch (the rows always divide evenly). Every rank must
# end with the weights that one GPU would have reached.


# %% answer="moving-to-ddp/port"
def train(model, batches):
    wrapped = nn.DataParallel(model.cuda())
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    for x, y in batches:
        optimizer.zero_grad()
        F.mse_loss(wrapped(x.cuda()), y.cuda()).backward()
        optimizer.step()


# %% reference="moving-to-ddp/port"
def train(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> None:
    """Each rank trains on its part of every batch, and backward averages the gradients."""
    gpu = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    wrapped = DistributedDataParallel(model.cuda(), device_ids=[gpu])
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    for x, y in batches:
        x, y = x.chunk(ranks)[rank], y.chunk(ranks)[rank]
        optimizer.zero_grad()
        F.mse_loss(wrapped(x.cuda()), y.cuda()).backward()
        optimizer.step()
    dist.destroy_process_group()


# %% wrong="moving-to-ddp/port" about="the whole batch" mistake="no sharding" edits="reference"
{"x.chunk(ranks)[rank], y.chunk(ranks)[rank]": "x, y"}


# %% wrong="moving-to-ddp/port" about="past the wrapper" mistake="ranks drift apart" edits="reference"
{"wrapped(x": "model(x"}


# %% wrong="moving-to-ddp/port" about="divided again" edits="reference"
{"F.mse_loss(": "(F.mse_loss(", ".backward()": " / ranks).backward()"}


# %% right="moving-to-ddp/port" about="all_reduce by hand" edits="reference"
{
    "DistributedDataParallel(model.cuda(), device_ids=[gpu])": "model.to(gpu)",
    "x.chunk(ranks)[rank], y.chunk(ranks)[rank]": "x[rank::ranks], y[rank::ranks]",
    "        optimizer.step()": (
        "        for p in model.parameters():\n"
        "            dist.all_reduce(p.grad)\n"
        "            p.grad /= ranks\n"
        "        optimizer.step()"
    ),
}


# %% [markdown]
# ## Who reads what
#
# Loading a whole batch in order to keep a part is wasteful. A `DistributedSampler` gives each rank
# its own part of the dataset. **Predict:** how will the second epoch differ from the first?

# %%
for rank in (0, 1):
    # Inside a rank, the sampler finds out num_replicas and rank by itself.
    sampler = DistributedSampler(range(8), num_replicas=2, rank=rank)
    print(f"rank {rank}: epoch 0 {list(sampler)}, epoch 1 {list(sampler)}")

# %% [markdown]
# Not at all. The ranks must agree on one shuffle, so it is seeded with the epoch's number, and you
# have to give that number with `sampler.set_epoch(epoch)`.

# %% [markdown] task="moving-to-ddp/sampler"
# `epochs_of` runs in every rank, with the process group already joined, and returns that rank's
# batches for each epoch. In an epoch the ranks together must see each item exactly once, in batches
# of `batch_size` (a rank's last may be short), and each epoch must be shuffled anew, so that
# items also change ranks. The items divide evenly between the ranks.


# %% answer="moving-to-ddp/sampler"
def epochs_of(dataset, batch_size, epochs):
    loader = DataLoader(dataset, batch_size, shuffle=True)
    result = []
    for _ in range(epochs):
        result.append(list(loader))
    return result


# %% reference="moving-to-ddp/sampler"
def epochs_of(dataset: Any, batch_size: int, epochs: int) -> list[list[Tensor]]:
    """This rank's batches, epoch by epoch."""
    sampler: DistributedSampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size, sampler=sampler)
    result = []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)  # the shuffle's seed, on which all ranks agree
        result.append(list(loader))
    return result


# %% wrong="moving-to-ddp/sampler" about="no set_epoch" mistake="no set_epoch" edits="reference"
{"sampler.set_epoch(epoch)": "pass"}


# %% wrong="moving-to-ddp/sampler" about="drop_last" edits="reference"
{"sampler=sampler": "sampler=sampler, drop_last=True"}


# %% wrong="moving-to-ddp/sampler" about="a seed for each rank" mistake="ranks shuffle differently" edits="reference"
{"Sampler(dataset)": "Sampler(dataset, seed=dist.get_rank())"}


# %% right="moving-to-ddp/sampler" about="a seeded permutation"
def epochs_of(dataset, batch_size, epochs):
    for epoch in range(epochs):
        order = torch.randperm(len(dataset), generator=torch.manual_seed(epoch))
        mine = order[dist.get_rank() :: dist.get_world_size()].tolist()
        yield DataLoader([dataset[i] for i in mine], batch_size)


# %% [markdown]
# When the items do not divide evenly, the sampler repeats a few. That is harmless in training, and
# skews a test score.
#
# ## Nobody gathers for you
#
# Each rank knows only its own loss and its own accuracy. `dist.all_reduce(tensor)` replaces a GPU
# tensor, in place, with its sum over all ranks. It is a *collective*: **every** rank must call it,
# and one that does not leaves the others waiting.

# %% [markdown] task="moving-to-ddp/metrics"
# The group is already joined, and the tensors are on this rank's GPU. Return, in every rank, the
# accuracy over all the ranks' rows, as a float. The ranks have different numbers of rows, and one
# may have none.


# %% answer="moving-to-ddp/metrics"
def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean().item()


# %% reference="moving-to-ddp/metrics"
def accuracy(logits: Tensor, labels: Tensor) -> float:
    """The accuracy over all ranks' rows. Every rank must call it."""
    counts = torch.tensor([(logits.argmax(1) == labels).sum(), len(labels)], device=logits.device)
    dist.all_reduce(counts)
    return (counts[0] / counts[1]).item()


# %% wrong="moving-to-ddp/metrics" about="averaged" mistake="mean of accuracies" edits="reference"
{"dist.all_reduce(counts)": "counts = counts / counts[1]; dist.all_reduce(counts)"}


# %% wrong="moving-to-ddp/metrics" about="rank 0 only" edits="reference"
{
    "dist.all_reduce(counts)": (
        "total = counts.clone(); dist.reduce(total, 0); counts = total * (dist.get_rank() == 0)"
    )
}


# %% right="moving-to-ddp/metrics" about="gathered objects" edits="reference"
{
    "dist.all_reduce(counts)": (
        "everyone = [None] * dist.get_world_size(); "
        "dist.all_gather_object(everyone, counts.tolist()); counts = "
        "torch.tensor(everyone).sum(0)"
    )
}


# %% [markdown]
# ## The five failures, under DDP

# %% [markdown] task="moving-to-ddp/survivors"
# The five forum models of lessons 01 to 05 are moved with `.cuda()`, unrepaired, and called under
# DDP. Say `True` for each that still shows its symptom.

# %% answer="moving-to-ddp/survivors"
still_fails = {
    "unmoved attributes": ...,
    "lost buffers": ...,
    "KeyError on replicate": ...,
    "split arguments": ...,
    "Tensor or Parameter": ...,
}


# %% reference="moving-to-ddp/survivors"
still_fails = {
    "unmoved attributes": True,  # .cuda() misses it, with or without a wrapper
    "lost buffers": False,  # forward runs on your own module
    "KeyError on replicate": False,  # nothing is replicated
    "split arguments": False,  # arguments are moved, never cut
    "Tensor or Parameter": False,  # the weights are your own Parameters
}


# %% wrong="moving-to-ddp/survivors" about="DDP cures all" mistake="mispredicts unmoved attributes" edits="reference"
{"True": "False"}


# %% [markdown]
# A symptom that is gone is not always a problem solved. Lesson 03's late thaw makes the ranks drift
# apart, and DDP does not support the `torch.autograd.grad` of lesson 05. Both are in
# [lesson 13](13_silent_drift.ipynb).
#
# Whatever needs the whole batch is still your job. DDP copies rank 0's buffers to the others as a
# forward pass begins (unless the one before ran under `no_grad`), so BatchNorm's running statistics
# follow one shard, as before. `nn.SyncBatchNorm` pools them, on GPUs only. A contrastive loss still
# sees one rank's rows.
#
# ## Out of the notebook
#
# Here is a whole script, `train.py`:
#
# ```python
# import os
#
# import torch
# import torch.distributed as dist
# from torch.nn.parallel import DistributedDataParallel
# from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
#
# torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
# dist.init_process_group("nccl")
#
# torch.manual_seed(0)  # so that every rank makes the same data
# x = torch.randn(256, 3)
# data = TensorDataset(x, x.sum(1, keepdim=True))
# sampler = DistributedSampler(data)
# loader = DataLoader(data, batch_size=32, sampler=sampler)
#
# wrapped = DistributedDataParallel(torch.nn.Linear(3, 1).cuda())
# optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
# for epoch in range(3):
#     sampler.set_epoch(epoch)
#     for x, y in loader:
#         optimizer.zero_grad()
#         torch.nn.functional.mse_loss(wrapped(x.cuda()), y.cuda()).backward()
#         optimizer.step()
#
# if dist.get_rank() == 0:
#     torch.save(wrapped.module.state_dict(), "model.pt")
# dist.destroy_process_group()
# ```
#
# Start it on one machine with
#
# ```
# torchrun --nproc-per-node 4 train.py
# ```
#
# To try it on simulated GPUs, use `dp-lessons run --ranks 4 train.py`.
#
# For several machines, run this on each, with its own `--node-rank`:
#
# ```
# torchrun --nnodes 3 --nproc-per-node 4 --node-rank 1 \
#     --master-addr FIRST_NODE --master-port 29500 train.py
# ```
#
# Each process learns who it is from `RANK` (among all), `LOCAL_RANK` (on its node) and
# `WORLD_SIZE`. All numbering starts at 0.

# %% [markdown] task="moving-to-ddp/torchrun"
# You are the **third** process started by the command with `--nnodes 3 --nproc-per-node 4
# --node-rank 1`, and your DataLoader has `batch_size=32`. Fill in the numbers.

# %% answer="moving-to-ddp/torchrun"
cluster = {
    "WORLD_SIZE": ...,
    "RANK": ...,
    "LOCAL_RANK": ...,
    "the GPU it should use": ...,
    "rows behind each optimizer step": ...,
}


# %% reference="moving-to-ddp/torchrun"
cluster = {
    "WORLD_SIZE": 12,
    "RANK": 6,  # node 0 has ranks 0 to 3
    "LOCAL_RANK": 2,
    "the GPU it should use": 2,  # LOCAL_RANK: this node has no GPU 6
    "rows behind each optimizer step": 384,
}


# %% wrong="moving-to-ddp/torchrun" about="GPU by rank" mistake="mispredicts the GPU it should use" edits="reference"
{'use": 2': 'use": 6'}


# %% [markdown]
# ## Remember
#
# Under DDP your module is itself again, and the rest is up to you: **choose the GPU** by
# `LOCAL_RANK`, **call the wrapper**, **share out the data** (and call `set_epoch`), and **reduce**
# whatever you report.
#
# ## Sources
#
# - `help(DistributedDataParallel)` and `help(DistributedSampler)`.
# - Further reading: `help(torch.distributed.run)`, which is torchrun.
#
# Next: [10 · Capstone](10_capstone.ipynb)
