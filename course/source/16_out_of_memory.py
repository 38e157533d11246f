# %% [markdown]
# # 16 · Out of memory
#
# "I have four GPUs. Three are nearly empty, and the job dies because GPU 0 is full."
#
# **You will be able to** work out a job's bytes on paper, read a picture of its memory, and choose
# the remedy for the part that is too large.
#
# This lesson always simulates its GPUs, and counts the bytes of tensors. A real GPU also holds
# CUDA's own context, the workspaces of its libraries, and freed blocks that torch keeps for reuse.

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

dp_lessons.use_gpus(4, simulate=True)

# %% role="setup" listing=true
from dp_lessons.lessons._jobs import join

# %% [markdown]
# ## The symptom
#
# A small model with many classes, on four GPUs of 16 MiB each. The logits of the whole batch take
# 8 MiB. **Predict:** does a step fit?


# %%
def usual_loss(model, x, y):
    return F.cross_entropy(nn.DataParallel(model)(x), y)


def one_step(loss_of):
    model = nn.Linear(16, 4096).cuda()
    x, y = torch.randn(512, 16).cuda(), torch.randint(4096, (512,)).cuda()
    loss_of(model, x, y).backward()


with dp_lessons.simulated_gpus(4, memory="16MiB"), dp_lessons.expect_error(torch.OutOfMemoryError):
    one_step(usual_loss)

# %% [markdown]
# ## Look inside
#
# `watch_memory` draws each GPU's bytes over time. Here is the same step with no limit.

# %%
with dp_lessons.watch_memory() as memory:
    one_step(usual_loss)
memory

# %% [markdown]
# Gather brings all the logits to GPU 0. The loss makes another tensor of that size there, and
# `backward` makes their gradients.

# %% [markdown] task="out-of-memory/balance"
# Return the same mean loss, with the same gradients, from a DataParallel over all GPUs. Through
# forward and backward, no GPU may hold more than 5.5 times the bytes of **one shard's** logits.
# The rows need not divide evenly. Everything that you are given is on GPU 0.


# %% answer="out-of-memory/balance"
def balanced_loss(model, x, y):
    return F.cross_entropy(nn.DataParallel(model)(x), y)


# %% reference="out-of-memory/balance"
class LossOfEachRow(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.model(x), y, reduction="none")


def balanced_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return nn.DataParallel(LossOfEachRow(model))(x, y).mean()


# %% wrong="out-of-memory/balance" about="a mean in each replica" mistake="mean of means" edits="reference"
{', reduction="none")': ")[None]"}


# %% wrong="out-of-memory/balance" about="one GPU" mistake="logits are gathered" edits="reference"
{"(model))": "(model), [0])"}


# %% right="out-of-memory/balance" about="sums" edits="reference"
{'"none")': '"sum")[None]', ".mean()": ".sum() / len(y)"}


# %% [markdown]
# The step with *your* `balanced_loss`:

# %%
with dp_lessons.watch_memory() as memory:
    one_step(balanced_loss)
memory

# %% [markdown]
# ## Where the bytes go
#
# A float32 takes 4 bytes, and 1 MiB is 1024 × 1024 bytes. If the weights take `W`:
#
# | Kind | Size | Held |
# |:--|:--|:--|
# | Weights | `W` | Always |
# | Gradients | `W` | From `backward` until `zero_grad` |
# | Adam's two moments | `2 W` | From its first step on |
# | DDP's buckets | `W` | From wrapping on |
# | Activations | Grows with the rows | From `forward` until `backward` |
#
# DDP divides only the last of these between the ranks.

# %% [markdown] task="out-of-memory/bytes"
# The model is `nn.Linear(1024, 1024, bias=False)`, trained with Adam on a single row. How many MiB
# does one GPU hold at each moment of the first step? Give whole numbers.

# %% answer="out-of-memory/bytes"
mebibytes = {
    "after .cuda()": ...,
    "after backward": ...,
    "after Adam's step": ...,
    "after zero_grad": ...,
    "after Adam's step, under DDP on 2 ranks": ...,
}


# %% reference="out-of-memory/bytes"
mebibytes = {
    "after .cuda()": 4,
    "after backward": 8,
    "after Adam's step": 16,
    "after zero_grad": 12,
    "after Adam's step, under DDP on 2 ranks": 20,  # the buckets are one more copy
}


# %% wrong="out-of-memory/bytes" about="DDP halves it" mistake="mispredicts after Adam's step, under DDP on 2 ranks" edits="reference"
{'ranks": 20': 'ranks": 8'}


# %% [markdown]
# ## GPU 0 again, under DDP
#
# Lesson 01's tensors stayed on the CPU when they should have moved. A saved tensor has the opposite
# habit: it remembers its GPU. **Predict:** rank 0 saved this one. Where does rank 1 put it?

# %%
import io

torch.save(torch.ones(3, device="cuda:0"), saved := io.BytesIO())


def loads():
    rank = join()
    return f"rank {rank}: {torch.load(io.BytesIO(saved.getvalue())).device}"


dp_lessons.launch(loads, 2)

# %% [markdown] task="out-of-memory/load"
# `load` runs in every rank. `model` is on the rank's GPU, and the file holds a `state_dict()` that
# was saved from GPU 0. The model must stay on its GPU. Load it with no byte on another rank's GPU,
# and with never more than one and a half times the model's size on your own.


# %% answer="out-of-memory/load"
def load(model, path):
    model.load_state_dict(torch.load(path))


# %% reference="out-of-memory/load"
def load(model: nn.Module, path: Any) -> None:
    model.load_state_dict(torch.load(path, map_location="cpu"))


# %% wrong="out-of-memory/load" about="to its own GPU" mistake="a second copy" edits="reference"
{'"cpu"': '"cuda"'}


# %% wrong="out-of-memory/load" about="on rank 0" mistake="not loaded" edits="reference"
{"    model.load": "    dist.get_rank() or model.load"}


# %% wrong="out-of-memory/load" about="assigned" edits="reference"
{'"cpu")': '"cpu"), assign=True'}


# %% right="out-of-memory/load" about="a function" edits="reference"
{'"cpu"': "lambda storage, place: storage"}


# %% [markdown]
# ## Every rank has the same moments
#
# Under DDP, all ranks compute the same Adam step, from identical copies of its state. It would be
# enough if each looked after a share of the parameters and sent the new values to the others. This
# idea is called ZeRO, and torch has it as `ZeroRedundancyOptimizer` in `torch.distributed.optim`.

# %% [markdown] task="out-of-memory/optimizer"
# `model` is a DDP wrapper around many layers of similar size. Return an object with `step()` and
# `zero_grad()` that trains exactly as this Adam does, while each rank holds at most 1.25 times its
# even share of Adam's state. Use torch's class, or write your own.


# %% answer="out-of-memory/optimizer"
def make_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


# %% reference="out-of-memory/optimizer"
def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), optimizer_class=torch.optim.Adam, lr=0.01)


# %% wrong="out-of-memory/optimizer" about="a share, and no more" mistake="updates are not shared" edits="starter"
{"model.parameters()": "list(model.parameters())[dist.get_rank() :: dist.get_world_size()]"}


# %% wrong="out-of-memory/optimizer" about="SGD needs no state" edits="starter"
{"optim.Adam": "optim.SGD"}


# %% right="out-of-memory/optimizer" about="by hand"
class make_optimizer:
    def __init__(self, model):
        self.zero_grad, self.weights = model.zero_grad, list(model.parameters())
        own = self.weights[dist.get_rank() :: dist.get_world_size()]
        self.adam = torch.optim.Adam(own, lr=0.01)

    def step(self):
        self.adam.step()
        for at, weight in enumerate(self.weights):
            dist.broadcast(weight.data, at % dist.get_world_size())


# %% [markdown]
# ## When it is the activations
#
# `forward` keeps what `backward` will need, for every row, and only `backward` frees it.

# %% [markdown] task="out-of-memory/budget"
# On one GPU, leave the same gradients in `model` as the starter does, with at most **a quarter** of
# its peak memory. There are a few hundred rows, and their number need not divide by anything.


# %% answer="out-of-memory/budget"
def backward_in_pieces(model, x, y):
    F.mse_loss(model(x), y).backward()


# %% reference="out-of-memory/budget"
def backward_in_pieces(model: nn.Module, x: Tensor, y: Tensor) -> None:
    for x_piece, y_piece in zip(x.chunk(8), y.chunk(8), strict=True):
        share = len(x_piece) / len(x)
        (F.mse_loss(model(x_piece), y_piece) * share).backward()


# %% wrong="out-of-memory/budget" about="equal weights" mistake="pieces weighted wrongly" edits="reference"
{"len(x_piece) / len(x)": "1 / 8"}


# %% wrong="out-of-memory/budget" about="one backward" mistake="keeps the activations"
def backward_in_pieces(model, x, y):
    F.mse_loss(torch.cat([model(piece) for piece in x.chunk(8)]), y).backward()


# %% right="out-of-memory/budget" about="recomputed"
from torch.utils.checkpoint import checkpoint


def backward_in_pieces(model, x, y):
    parts = [checkpoint(model, piece, use_reentrant=False) for piece in x.split(20)]
    F.mse_loss(torch.cat(parts), y).backward()


# %% [markdown]
# First the whole batch, and then *your* function:

# %%
with dp_lessons.simulated_gpus(1), dp_lessons.watch_memory() as memory:
    model = nn.Sequential(nn.Linear(2, 1024), nn.Tanh(), nn.Linear(1024, 1)).cuda()
    x, y = torch.randn(400, 2).cuda(), torch.randn(400, 1).cuda()
    F.mse_loss(model(x), y).backward()
    backward_in_pieces(model, x, y)
memory

# %% [markdown]
# ## Remember
#
# **Find out which kind is too large** before you choose a remedy. Activations: smaller pieces.
# Optimizer state: shard it. One GPU fuller than the rest: look for a gather, or a `torch.load`
# without `map_location`. If the weights themselves do not fit, you need the next lesson.
#
# ## Sources
#
# - `help(torch.load)`, for `map_location`, and `help(torch.cuda.max_memory_allocated)`.
# - `gradient_as_bucket_view` in `help(DistributedDataParallel)`, which saves the buckets' copy.
# - Further reading: `help(torch.utils.checkpoint.checkpoint)`, which computes activations again
#   instead of keeping them.
#
# Next: [17 · Sharding](17_sharding.ipynb)
