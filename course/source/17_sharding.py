# %% [markdown]
# # 17 · Sharding
#
# "The model no longer fitted on one GPU, so I added FSDP. Now it fits, and runs, and the loss does
# not move at all."
#
# **You will be able to** shard a model with `fully_shard`, clip and save it correctly, and split a
# single layer between GPUs.

# %% role="setup"
import dp_lessons

# %% role="setup"
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

dp_lessons.use_gpus(2)

# %% role="setup" listing=true
from dp_lessons.lessons._jobs import join
from dp_lessons.lessons.sharding import deep_net

# %% [markdown]
# ## The symptom
#
# Under *fully sharded data parallelism* (FSDP), each rank still has its own data, but keeps only a
# slice of each weight, of its gradient and of its optimizer state. `fully_shard(module)` arranges
# that in place, and moves the slices to the rank's GPU. **Predict:** what are the three losses?


# %%
def optimizer_first(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for layer in model:
        fully_shard(layer)
    fully_shard(model)
    return optimizer


def job(prepare, steps=3):
    join()
    torch.manual_seed(0)
    model, x, losses = deep_net(), torch.randn(4, 3).cuda(), []
    optimizer = prepare(model)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(round(loss.item(), 4))
    return losses


dp_lessons.launch(job, 2, optimizer_first)

# %% [markdown]
# ## Look inside


# %%
def before_and_after():
    join()
    layer = nn.Linear(24, 24)
    before = layer.weight
    fully_shard(layer)
    after = layer.weight
    shapes = f"shape {tuple(after.shape)}, of which this rank has {tuple(after.to_local().shape)}"
    return f"same object: {after is before}; now a {type(after).__name__} of {shapes}"


dp_lessons.launch(before_and_after, 2)

# %% [markdown]
# As in lesson 05, the weight is not the object that you made. It is a new parameter, a `DTensor`,
# which knows the whole shape and holds some of the rows. The optimizer still steps the old ones.
#
# Each call of `fully_shard` makes a *unit* of the parameters that no earlier call has taken, so
# shard the layers first and the whole model last. Just before a unit runs, the ranks **all-gather**
# its weights, and afterwards they free them again. In `backward` they gather once more. Then a
# **reduce-scatter** averages the gradient and leaves each rank with its own slice. So the smaller
# the units, the less is whole at any moment.

# %% [markdown] task="sharding/order"
# Your functions run in every rank, with the group joined. `model` is a `deep_net`, equal on all
# ranks. Shard every parameter, with each layer as a unit of its own, and return an SGD optimizer
# with `lr=0.1` that really trains the model.


# %% answer="sharding/order"
def prepare(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    fully_shard(model)
    return optimizer


# %% reference="sharding/order"
def prepare(model: nn.Sequential) -> torch.optim.Optimizer:
    for layer in model:
        fully_shard(layer)
    fully_shard(model)
    return torch.optim.SGD(model.parameters(), lr=0.1)  # now these are the shards


# %% wrong="sharding/order" about="only the outermost" mistake="one unit" edits="reference"
{"fully_shard(layer)": "pass"}


# %% wrong="sharding/order" about="the optimizer first" mistake="the step changes nothing" edits="starter"
{"    fully_shard(model)": "    [fully_shard(each) for each in (*model, model)]"}


# %% right="sharding/order" about="each Linear" edits="reference"
{"in model:": "in [m for m in model.modules() if isinstance(m, nn.Linear)]:"}


# %% [markdown]
# One step after *your* `prepare`: first its collectives, and then rank 0's memory. With one unit
# for each layer, the weights are gathered and freed a layer at a time.

# %%
dp_lessons.trace_ranks(job, 2, prepare, 1)


# %%
def watch():
    join()
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(6)))
    prepare(model)
    with dp_lessons.watch_memory() as memory:
        model(torch.randn(4, 512).cuda()).sum().backward()
    return memory


dp_lessons.launch(watch, 2)[0]

# %% [markdown]
# ## No rank has the whole gradient
#
# Clipping needs the norm of everything: the root of the sum of the squares of all numbers, on all
# ranks. A rank that measures only its own slices finds a smaller norm, and a different one from its
# neighbour's. Given `DTensor`s, torch's `clip_grad_norm_` adds up over the ranks for you. With the
# older `FullyShardedDataParallel` class it does not, and you must call `model.clip_grad_norm_`.

# %% [markdown] task="sharding/norm"
# Write it yourself. `shards` are plain tensors, this rank's slices of the gradient, and some may be
# empty. Return the norm of the whole gradient. If that is above `max_norm`, scale the shards in
# place so that it becomes `max_norm`.


# %% answer="sharding/norm"
def clip_shards_(shards, max_norm):
    norm = torch.cat([shard.flatten() for shard in shards]).norm().item()
    for shard in shards:
        shard.mul_(min(max_norm / (norm + 1e-6), 1))
    return norm


# %% reference="sharding/norm"
def clip_shards_(shards: list[Tensor], max_norm: float) -> float:
    squares = torch.stack([shard.square().sum() for shard in shards]).sum()
    dist.all_reduce(squares)
    norm = squares.sqrt().item()
    for shard in shards:
        shard.mul_(min(max_norm / (norm + 1e-6), 1))
    return norm


# %% wrong="sharding/norm" about="norms added" mistake="adds the norms" edits="reference"
{"all_reduce(squares)": "all_reduce(squares.sqrt_())", "squares.sqrt().": "squares."}


# %% wrong="sharding/norm" about="always scales" mistake="scales up" edits="reference"
{"(norm + 1e-6), 1)": "norm, 1e9)"}


# %% right="sharding/norm" about="a norm of norms"
def clip_shards_(shards, max_norm):
    own = torch.cat([shard.flatten() for shard in shards]).norm()[None]
    norms = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(norms, own)
    if (norm := torch.cat(norms).norm()) > max_norm:
        for shard in shards:
            shard *= max_norm / norm
    return norm


# %% [markdown]
# ## No rank has the whole model
#
# So lesson 09's advice, to save on rank 0, now saves rank 0's slices. `weight.full_tensor()` gives
# the whole of a `DTensor`. **Predict:** can rank 0 call it as it saves?


# %%
def saves_on_rank_0():
    rank = join()
    layer = fully_shard(nn.Linear(24, 24))
    if rank == 0:
        layer.weight.full_tensor().cpu()
    dist.barrier()


with dp_lessons.simulated_gpus(2), dp_lessons.expect_error():  # real GPUs would hang
    dp_lessons.launch(saves_on_rank_0, 2)

# %% [markdown]
# No. It is an all-gather, so every rank has to call it.

# %% [markdown] task="sharding/checkpoint"
# `model` is sharded, and every rank calls `save_whole`. Exactly one rank must `torch.save` to
# `path` a `state_dict()` of whole, plain tensors on the CPU. Such a file loads into an unsharded
# model, and so on any number of ranks.


# %% answer="sharding/checkpoint"
def save_whole(model, path):
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), path)


# %% reference="sharding/checkpoint"
def save_whole(model: nn.Module, path: Any) -> None:
    """Every rank must call it. One tensor at a time is whole on a GPU."""
    state = {name: value.full_tensor().cpu() for name, value in model.state_dict().items()}
    if dist.get_rank() == 0:
        torch.save(state, path)
    dist.barrier()


# %% wrong="sharding/checkpoint" about="gathers on rank 0" mistake="a rank waits for ever" edits="reference"
{"    state = {": "    if dist.get_rank() == 0: state = {"}


# %% wrong="sharding/checkpoint" about="local slices" mistake="saves shards" edits="reference"
{"value.full_tensor().cpu()": "value.to_local().cpu()"}


# %% wrong="sharding/checkpoint" about="left on the GPU" mistake="saved from a GPU" edits="reference"
{".cpu()": ""}


# %% wrong="sharding/checkpoint" about="all write" mistake="not one writer" edits="reference"
{"dist.get_rank() == 0": "True"}


# %% right="sharding/checkpoint" about="torch's own"
from torch.distributed.checkpoint import state_dict as sd


def save_whole(model, path):
    options = sd.StateDictOptions(full_state_dict=True, cpu_offload=True)
    if state := sd.get_model_state_dict(model, options=options):
        torch.save(state, path)


# %% [markdown]
# ## One weight in two layers
#
# Language models often use one matrix both to read words and to predict them.

# %% role="setup" listing=true
from dp_lessons.lessons.sharding import TiedModel

# %% [markdown] task="sharding/tied"
# Shard every parameter of a `TiedModel`, with each of its blocks as a unit. The tied layers must
# stay one weight, and train as they do on one device.


# %% answer="sharding/tied"
def shard_tied(model):
    for layer in (model.embed, *model.blocks, model.head):
        fully_shard(layer)
    fully_shard(model)


# %% reference="sharding/tied"
def shard_tied(model: Any) -> None:
    for block in model.blocks:
        fully_shard(block)
    fully_shard(model)  # this unit gets what is left: the one matrix of embed and head


# %% wrong="sharding/tied" about="a copy for the head" mistake="splits the tie" edits="starter"
{"    for layer": ("    model.head.weight = nn.Parameter(model.embed.weight + 0)\n    for layer")}


# %% wrong="sharding/tied" about="only the outermost" mistake="one unit" edits="reference"
{"fully_shard(block)": "pass"}


# %% right="sharding/tied" about="each Linear" edits="reference"
{"fully_shard(block)": "fully_shard(block[0])"}


# %% [markdown]
# ## When one layer is too large
#
# FSDP makes each unit whole for a moment. *Tensor parallelism* never does. All ranks get the
# **same** rows, and each computes some of a layer's hidden features. For `gelu(x @ up.T) @ down.T`,
# give rank `r` some rows of `up` and the matching columns of `down`. Then
#
# ```
# output = sum over r of  gelu(x @ up_r.T) @ down_r.T
# ```
#
# That is one all-reduce in `forward`. All ranks then compute the same loss, so each already has the
# whole gradient of the output, and there is nothing to add. But `x` is used by every rank, so *its*
# gradient is a sum over the ranks. That is one all-reduce in `backward`.

# %% [markdown] task="sharding/tensor-parallel"
# `x` is the same on every rank, and `up` and `down` are this rank's slices. Return the whole output
# on every rank. Its `backward` must give `x` its whole gradient, and `up` and `down` their slices
# of theirs. Use two all-reduces in all, and no other collective. Lesson 14 showed how to write a
# `torch.autograd.Function`.


# %% answer="sharding/tensor-parallel"
def split_mlp(x, up, down):
    return F.gelu(x @ up.T) @ down.T


# %% reference="sharding/tensor-parallel"
def summed(tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return summed(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return summed(gradients[0])


def split_mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return SumInForward.apply(F.gelu(SumInBackward.apply(x) @ up.T) @ down.T)


# %% wrong="sharding/tensor-parallel" about="only forward" mistake="partial gradient of x" edits="reference"
{"SumInBackward.apply(x)": "x"}


# %% wrong="sharding/tensor-parallel" about="both ways" mistake="adds equal gradients" edits="reference"
{"return gradients[0]": "return summed(gradients[0])"}


# %% right="sharding/tensor-parallel" about="a hook and a detached difference"
def split_mlp(x, up, down):
    def total(tensor):
        dist.all_reduce(tensor := tensor.detach().clone())
        return tensor

    (x := x.clone()).register_hook(total)
    part = F.gelu(x @ up.T) @ down.T
    return part + (total(part) - part.detach())


# %% [markdown]
# ## Remember
#
# Sharding **replaces the parameters**, so build the optimizer last. Shard from the inside out, and
# keep tied weights in one unit. Anything about the whole model, such as a norm or a checkpoint, is
# now **a collective**.
#
# ## Sources
#
# - `help(fully_shard)`, and `help(torch.distributed.tensor.DTensor.full_tensor)`.
# - `help(torch.distributed.fsdp.FullyShardedDataParallel.clip_grad_norm_)`.
# - Further reading: `ColwiseParallel` and `RowwiseParallel` in `torch.distributed.tensor.parallel`,
#   which are the last exercise, ready made.
#
# Next: [18 · Final](18_final.ipynb)
