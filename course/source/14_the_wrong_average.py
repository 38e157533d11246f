# %% [markdown]
# # 14 · The wrong average
#
# "One batch of 8, or four micro-batches of 2 on two GPUs: it should be the same training. Why are
# my loss curves different?" The ranks agree with each other to the last bit. They agree on the
# wrong gradient.
#
# **You will be able to** make accumulation, clipping and a contrastive loss under DDP give exactly
# the gradient that one large batch gives on one device.

# %% role="setup"
import dp_lessons

# %% role="setup"
import contextlib
import copy
import os
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

dp_lessons.use_gpus(2)

# %% role="setup" listing=true
from dp_lessons.lessons._jobs import join, small_net

# %% [markdown]
# ## The symptom
#
# `backward` **adds** to `.grad`. So a batch that is too large for memory can go through in
# *micro-batches*, with one optimizer step at the end. This is the usual recipe, for a language
# model whose targets are padded with `-100`:


# %%
def usual_recipe(model, micro_batches):
    for x, target in micro_batches:
        loss = F.cross_entropy(model(x).flatten(0, 1), target.flatten())
        (loss / len(micro_batches)).backward()


# %% [markdown]
# We can measure how much each token counts, by giving every token a parameter of its own.
# **Predict:** in one batch on one device, all real tokens count the same. Which count most here?


# %% alt="The weight of each token, by rank and micro-batch. Tokens in short sequences count up to four times too much."
real = torch.arange(12) < torch.tensor([12, 11, 9, 8, 4, 3, 2, 1])[:, None]


def measure(recipe):
    rank = join()
    model = nn.Embedding.from_pretrained(torch.zeros(96, 2), freeze=False).cuda()
    tokens, targets = torch.arange(96).view(8, 12).cuda(), torch.where(real, 0, -100).cuda()
    micro_batches = list(zip(tokens.split(2), targets.split(2), strict=True))
    recipe(DistributedDataParallel(model), micro_batches[2 * rank : 2 * rank + 2])
    return model.weight.grad[:, 1].view(8, 12).cpu() * 2 * real.sum()


def show_weights(recipe):
    weights = dp_lessons.launch(measure, 2, recipe)[0]
    plt.figure(figsize=(6.5, 2.8))
    plt.pcolormesh(weights.where(real, torch.nan), cmap="Oranges", vmin=0, vmax=5, edgecolors="w")
    labels = [f"rank {n // 2}, micro-batch {n % 2}: {weights[2 * n, 0]:.2f}" for n in range(4)]
    plt.yticks([1, 3, 5, 7], labels)
    plt.hlines([2, 4, 6], 0, 12, colors="black", linestyles=[":", "-", ":"])
    plt.ylim(8, 0)
    plt.xlabel("token")
    plt.colorbar(label="weight (should be 1)")
    plt.show()


show_weights(usual_recipe)

# %% [markdown]
# ## Look inside
#
# This is lesson 06's mean of means, twice: over the micro-batches, and then over the ranks. The
# loss that you want is
#
# ```
# (sum of the losses of all real tokens) / N
# ```
#
# where `N` counts the real tokens of every micro-batch on every rank. Sums can be cut into pieces.
# So let each micro-batch give its **sum** divided by `N`. Then multiply by the number of ranks,
# because DDP is going to divide by it.

# %% [markdown] task="the-wrong-average/tokens"
# Your functions run in every rank. `model` is a DDP wrapper with no gradients yet, and the
# micro-batches are this rank's own, on its GPU. All ranks have equally many. Call `backward` once
# for each.
#
# Leave in `.grad` the gradient of the mean loss over all real tokens. A micro-batch may be nothing
# but padding.


# %% answer="the-wrong-average/tokens"
def accumulate(model, micro_batches):
    for x, target in micro_batches:  # model(x): (rows, steps, classes), target: (rows, steps)
        loss = F.cross_entropy(model(x).flatten(0, 1), target.flatten())
        (loss / len(micro_batches)).backward()


# %% reference="the-wrong-average/tokens"
def accumulate(model: nn.Module, micro_batches: Any) -> None:
    tokens = torch.stack([(target != -100).sum() for _, target in micro_batches]).sum()
    dist.all_reduce(tokens)
    for x, target in micro_batches:
        loss = F.cross_entropy(model(x).flatten(0, 1), target.flatten(), reduction="sum")
        (loss * dist.get_world_size() / tokens).backward()


# %% wrong="the-wrong-average/tokens" about="this rank's count" mistake="counts one rank" edits="reference"
{"dist.all_reduce(tokens)": "tokens *= dist.get_world_size()"}


# %% wrong="the-wrong-average/tokens" about="forgets DDP's division" mistake="averaged twice" edits="reference"
{" * dist.get_world_size()": ""}


# %% right="the-wrong-average/tokens" about="divides afterwards"
def accumulate(model, micro_batches):
    count = torch.zeros((), device="cuda")
    for x, target in micro_batches:
        F.cross_entropy(model(x).transpose(1, 2), target, reduction="sum").backward()
        count += (target >= 0).sum()
    dist.all_reduce(count, dist.ReduceOp.AVG)
    for p in model.parameters():
        p.grad /= count


# %% [markdown]
# The weights under *your* `accumulate`:

# %% alt="The weight of each token under the learner's own accumulate."
show_weights(accumulate)

# %% [markdown]
# ## Average once
#
# Every `backward` above sends all the gradients round the ring, though only the last result is
# used. Inside `with model.no_sync():` gradients add up locally, and the first `backward` outside
# averages the total. DDP decides which it will be during **`forward`**.

# %% [markdown] task="the-wrong-average/no-sync"
# Here all micro-batches have equally many rows, and there may be just one. Give the same gradients
# as the starter, still with one `backward` for each micro-batch, but with **one** all-reduce. (The
# model fits in one bucket.)


# %% answer="the-wrong-average/no-sync"
def accumulate_quietly(model, micro_batches):
    for x, y in micro_batches:
        (F.mse_loss(model(x), y) / len(micro_batches)).backward()


# %% reference="the-wrong-average/no-sync"
def accumulate_quietly(model: Any, micro_batches: Any) -> None:
    for number, (x, y) in enumerate(micro_batches, 1):
        with contextlib.nullcontext() if number == len(micro_batches) else model.no_sync():
            (F.mse_loss(model(x), y) / len(micro_batches)).backward()


# %% wrong="the-wrong-average/no-sync" about="only backward is inside" mistake="still averages" edits="reference"
{
    "        with contextlib": "        out = model(x)\n        with contextlib",
    "F.mse_loss(model(x), y)": "F.mse_loss(out, y)",
}


# %% wrong="the-wrong-average/no-sync" about="one backward" mistake="no accumulation"
def accumulate_quietly(model, micro_batches):
    x, y = map(torch.cat, zip(*micro_batches))
    F.mse_loss(model(x), y).backward()


# %% wrong="the-wrong-average/no-sync" about="all inside" mistake="never averaged" edits="reference"
{"number == len(micro_batches)": "False"}


# %% right="the-wrong-average/no-sync" about="the last one apart"
def accumulate_quietly(model, micro_batches):
    def backward(x, y):
        F.mse_loss(model(x), y).div(len(micro_batches)).backward()

    with model.no_sync():
        for batch in micro_batches[:-1]:
            backward(*batch)
    backward(*micro_batches[-1])


# %%
def count_calls():
    join()
    batch = torch.randn(4, 3).cuda(), torch.randn(4, 1).cuda()
    accumulate_quietly(DistributedDataParallel(small_net().cuda()), [batch] * 4)


calls = dp_lessons.trace_ranks(count_calls, 2).collectives()
print("all-reduces for 4 micro-batches:", sum(call["kind"] == "all_reduce" for call in calls))

# %% [markdown]
# ## Clip the whole gradient
#
# Clipping scales a gradient down if its norm is above a limit. It is not linear, so it cannot be
# done piece by piece. **Predict:** two pieces are 3 and -2, and the limit is 1. Does it matter
# whether you add or clip first?

# %%
pieces = torch.tensor([3.0, -2.0])
print("add, then clip:", pieces.sum().clamp(-1, 1).item())
print("clip, then add:", pieces.clamp(-1, 1).sum().item())

# %% [markdown] task="the-wrong-average/clip"
# All micro-batches have equally many rows. Make one step equal to that of one device, which
# computes the gradient over all ranks' rows, clips it to `max_norm` and steps. Return that
# gradient's norm before clipping.


# %% answer="the-wrong-average/clip"
def clipped_step(model, optimizer, micro_batches, max_norm):
    optimizer.zero_grad()
    for x, y in micro_batches:
        (F.mse_loss(model(x), y) / len(micro_batches)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    return norm.item()


# %% reference="the-wrong-average/clip"
def clipped_step(model: nn.Module, optimizer: Any, micro_batches: Any, max_norm: float) -> float:
    optimizer.zero_grad()
    for x, y in micro_batches:
        (F.mse_loss(model(x), y) / len(micro_batches)).backward()
    whole_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    return whole_norm.item()


# %% wrong="the-wrong-average/clip" about="after the step" mistake="clips a part" edits="reference"
{
    ("whole_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)\n    optimizer.step()"): (
        "optimizer.step()\n    whole_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)"
    )
}


# %% wrong="the-wrong-average/clip" about="each layer" mistake="clips a part" edits="reference"
{"model.parameters()": "model.module[0].parameters()"}


# %% right="the-wrong-average/clip" about="by hand" edits="reference"
{
    "whole_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)": (
        "grads = [p.grad for p in model.parameters()]\n"
        "    whole_norm = torch.cat([g.flatten() for g in grads]).norm()\n"
        "    torch._foreach_mul_(grads, min(1.0, max_norm / whole_norm.item()))"
    )
}


# %% [markdown]
# ## Rows that need each other
#
# A *contrastive* loss (lesson 06) scores each row of `a` against every row of `b`, and uses
# cross-entropy to make the row's own partner score highest. So it needs **all** the rows.
# DataParallel's gather was differentiable. **Predict:** is `dist.all_gather`?


# %%
def gathers():
    join()
    features = nn.Linear(3, 2).cuda()(torch.randn(4, 3).cuda())
    parts = [torch.empty_like(features) for _ in range(2)]
    dist.all_gather(parts, features)
    torch.cat(parts).square().mean().backward()


with dp_lessons.expect_error(RuntimeError):
    dp_lessons.launch(gathers, 2)

# %% [markdown]
# That is the lucky case. If the loss has any other path to the weights, nothing raises, and a part
# of the gradient is missing.
#
# You can give any operation a gradient by writing both directions yourself. `backward` is given the
# gradient of the output, and returns the gradient of the input:


# %%
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


x = torch.ones(3, requires_grad=True)
Double.apply(x).sum().backward()
x.grad

# %% [markdown]
# What is the backward of a gather? Rank 0's rows are used in **every** rank's loss. So their
# gradient is the **sum**, over the ranks, of what each has found for those rows.

# %% [markdown] task="the-wrong-average/contrastive"
# `a` and `b` are this rank's features, from a DDP encoder, and row `i` of one belongs with row `i`
# of the other. All ranks have equally many rows. Return a loss whose `backward`, once DDP has
# averaged, gives the encoder the gradient that the starter gives on one device with all the rows.


# %% answer="the-wrong-average/contrastive"
def pair_loss(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a), device=a.device))


# %% reference="the-wrong-average/contrastive" listing=true
from dp_lessons.fixes.the_wrong_average import GatherWithGradient, pair_loss


# %% wrong="the-wrong-average/contrastive" about="a plain gather" mistake="gather cuts the gradient" edits="reference"
{"GatherWithGradient.apply(b)": "GatherWithGradient.apply(b).detach()"}


# %% wrong="the-wrong-average/contrastive" about="only its own gradient" mistake="wrong gradient" edits="reference"
{"dist.all_reduce(total)": "pass"}


# %% right="the-wrong-average/contrastive" about="the whole loss on every rank"
def pair_loss(a, b):
    def everyone(rows):
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows.detach())
        parts[dist.get_rank()] = rows
        return torch.cat(parts)

    scores = everyone(a) @ everyone(b).T
    partners = torch.arange(len(scores), device=a.device)
    return F.cross_entropy(scores, partners) * dist.get_world_size()


# %% [markdown]
# ## Remember
#
# DDP gives each **rank** the same weight, and accumulation does so for each **micro-batch**. Write
# down the loss of the whole batch first, and split only its **sums**. Whatever is not a sum, such
# as clipping or comparing rows, needs the whole. That the ranks agree proves nothing here:
# **compare with one device**.
#
# ## Sources
#
# - `help(DistributedDataParallel.no_sync)`, and the note on sums and means in the class's own help.
# - `help(F.cross_entropy)`, for `reduction` and `ignore_index`.
# - Further reading: `help(torch.autograd.Function)`.
#
# Next: [15 · Data, seeds and resuming](15_data_seeds_and_resume.ipynb)
