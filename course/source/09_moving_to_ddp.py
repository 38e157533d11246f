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
