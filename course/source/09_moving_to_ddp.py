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
#
# Here rank 0 sees the input 1, and rank 1 sees 3. The gradient of `w * x` is `x`. **Predict:** what
# gradient does each rank end up with?


# %%
def one_step(use_wrapper):
    gpu = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(gpu)  # from here on, .cuda() means this rank's GPU
    dist.init_process_group("nccl")  # waits until every rank has joined

    model = nn.Linear(1, 1, bias=False).cuda()
    wrapped = DistributedDataParallel(model, device_ids=[gpu])
    x = torch.tensor([1.0 + 2 * dist.get_rank()]).cuda()
    (wrapped if use_wrapper else model)(x).backward()

    dist.destroy_process_group()
    return f"process {os.getpid()} on {x.device}: gradient {model.weight.grad.item()}"


dp_lessons.launch(one_step, 2, True)

# %% [markdown]
# Both have the mean, so both take the same step and stay identical. **Predict:** and if we call the
# model instead of the wrapper?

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

# %% [markdown] task="moving-to-ddp/sampler"
# `epochs_of` runs in every rank, with the process group already joined, and returns that rank's
# batches for each epoch. In an epoch the ranks together must see each item exactly once, in batches
# of `batch_size` (a rank's last may be short), and each epoch must be shuffled anew. The items
# divide evenly between the ranks.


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
# ## Old acquaintances

# %% [markdown] task="moving-to-ddp/survivors"
# The five forum models of lessons 01 to 05 are moved with `.cuda()`, unrepaired, and called under
# DDP. Say `True` for each that still shows its symptom. The check tries them in real processes.

# %% answer="moving-to-ddp/survivors"
still_fails = {
    "unmoved attributes": ...,
    "lost buffers": ...,
    "KeyError on replicate": ...,
    "split arguments": ...,
    "Tensor or Parameter": ...,
}

# %% [markdown]
# Whatever needs the whole batch is still your job. Buffers are overwritten with rank 0's before
# each forward pass, so BatchNorm's running statistics follow one shard, as before;
# `nn.SyncBatchNorm` pools them, on GPUs only. A contrastive loss still sees one rank's rows.
#
# ## Out of the notebook
#
# Put `train` in a script, and start it on one machine with
#
# ```
# torchrun --nproc-per-node 4 train.py
# ```
#
# To try it on simulated GPUs, write `-m dp_lessons run train.py` in place of `train.py`.
#
# For several machines, run this on each, with its own `--node-rank`:
#
# ```
# torchrun --nnodes 3 --nproc-per-node 4 --node-rank 1 \
#     --master-addr FIRST_NODE --master-port 29500 train.py
# ```
#
# Each process learns who it is from `RANK` (among all), `LOCAL_RANK` (on its node) and
# `WORLD_SIZE`. Save checkpoints from rank 0 only, and from `wrapped.module`.

# %% [markdown] task="moving-to-ddp/torchrun"
# You are the **third** process started by that second command, and your DataLoader has
# `batch_size=32`. Fill in the numbers.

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
# Next: [10 · Capstone](10_capstone.ipynb)
