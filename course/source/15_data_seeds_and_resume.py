# %% [markdown]
# # 15 · Data, seeds and resuming
#
# "My test set has 21 items, and the log says that 22 were scored." And later, from the same job:
# "After a restart from a checkpoint, the loss jumps."
#
# **You will be able to** give each item to exactly one rank, seed a job so that only the right
# things are equal, and resume one so that nobody could tell that it had stopped.

# %% role="setup"
import dp_lessons

# %% role="setup"
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    get_worker_info,
)

dp_lessons.use_gpus(2)

# %% role="setup" listing=true
from dp_lessons.lessons._jobs import join

# %% [markdown]
# ## The symptom
#
# **Predict:** 21 items go to 2 ranks through a `DistributedSampler`. How many does each get?


# %% alt="Which of 21 items each rank gets. Item 0 goes to both ranks."
def show_items(items_by_rank):
    plt.figure(figsize=(7, 1.5))
    for rank, items in enumerate(items_by_rank):
        plt.plot(items, [rank] * len(items), "s", markersize=11)
    everything = list(itertools.chain(*items_by_rank))
    for item in {item for item in everything if everything.count(item) > 1}:
        plt.axvspan(item - 0.45, item + 0.45, color="red", alpha=0.2, linewidth=0)
    plt.yticks([0, 1], [f"rank {r}: {len(items)} items" for r, items in enumerate(items_by_rank)])
    plt.xticks(range(21))
    plt.ylim(1.6, -0.6)
    plt.xlabel(f"item ({len(everything)} are scored)")
    plt.show()


show_items([list(DistributedSampler(range(21), 2, rank, shuffle=False)) for rank in (0, 1)])

# %% [markdown]
# ## Look inside
#
# The sampler repeats items until all ranks have equally many. In training that prevents lesson 12's
# hang. In a test it changes the score, and `drop_last=True` only changes it in another way.
#
# An evaluation needs no equal shares, as long as its loop makes no collective. So call the plain
# model, not the wrapper. A DataLoader takes any list or range of indices as its `sampler`.

# %% [markdown] task="data-seeds-and-resume/score"
# Your code runs in every rank, with the group joined. `model` is not wrapped, and is on the rank's
# GPU. `dataset` is the whole test set, on the CPU. Return the exact accuracy on every rank. The
# ranks must share the work as evenly as they can, and there may be fewer items than ranks.


# %% answer="data-seeds-and-resume/score"
@torch.no_grad()
def score(model, dataset):
    sampler = DistributedSampler(dataset, shuffle=False)
    totals = torch.zeros(2, device="cuda")
    for x, y in DataLoader(dataset, batch_size=4, sampler=sampler):
        totals[0] += (model(x.cuda()).argmax(1) == y.cuda()).sum()
        totals[1] += len(y)
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


# %% reference="data-seeds-and-resume/score"
@torch.no_grad()
def score(model: nn.Module, dataset: Any) -> float:
    mine = range(dist.get_rank(), len(dataset), dist.get_world_size())
    totals = torch.zeros(2, device="cuda")
    for x, y in DataLoader(dataset, batch_size=4, sampler=mine):
        totals[0] += (model(x.cuda()).argmax(1) == y.cuda()).sum()
        totals[1] += len(y)
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


# %% wrong="data-seeds-and-resume/score" about="drop_last" mistake="miscounts" edits="starter"
{"False)": "False, drop_last=True)"}


# %% wrong="data-seeds-and-resume/score" about="everything everywhere" mistake="no sharding" edits="reference"
{"range(dist.get_rank(), len(dataset), dist.get_world_size())": "range(len(dataset))"}


# %% right="data-seeds-and-resume/score" about="blocks" edits="reference"
{
    "range(dist.get_rank(), len(dataset), dist.get_world_size())": (
        "torch.arange(len(dataset)).tensor_split(dist.get_world_size())[dist.get_rank()].tolist()"
    )
}


# %% [markdown]
# The items that *your* `score` gives to the model:


# %% alt="Which of 21 items each rank scores with the learner's own function."
def items_scored():
    join()
    model, seen = nn.Linear(1, 2).cuda(), []
    model.register_forward_pre_hook(lambda module, args: seen.extend(args[0].flatten().tolist()))
    score(model, TensorDataset(torch.arange(21.0)[:, None], torch.zeros(21)))
    return seen


show_items(dp_lessons.launch(items_scored, 2))

# %% [markdown]
# ## Data with no index
#
# An `IterableDataset` is read from start to end, so no sampler can share it out. In lesson 04,
# DataParallel cut what it should not. Here nobody cuts anything: every rank reads the whole stream.
# So does every *worker*, the processes that a DataLoader with `num_workers` starts, each with its
# own copy of the data set.
#
# In a worker, `get_worker_info()` has an `id` and `num_workers`. With no workers it is `None`.

# %% [markdown] task="data-seeds-and-resume/stream"
# Each call of `read()` starts the same stream again. Make the ranks together yield each item
# exactly once, with any number of workers or none, on every pass over the data. Take turns, so that
# the shares are nearly equal. Items can be any Python values. The data set is built in the rank,
# after the group is joined.


# %% answer="data-seeds-and-resume/stream"
class Stream(IterableDataset):
    def __init__(self, read):
        self.read = read

    def __iter__(self):
        return self.read()


# %% reference="data-seeds-and-resume/stream"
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


# %% wrong="data-seeds-and-resume/stream" about="ranks only" mistake="workers repeat items" edits="reference"
{"if info else": "if False else"}


# %% wrong="data-seeds-and-resume/stream" about="workers only" mistake="ranks repeat items" edits="reference"
{"dist.get_rank(), dist.get_world_size()": "0, 1"}


# %% right="data-seeds-and-resume/stream" about="by rank first" edits="reference"
{"worker * self.ranks + self.rank": "self.rank * workers + worker"}


# %% [markdown]
# ## One seed is not enough
#
# **Predict:** the script begins with `torch.manual_seed(0)`. What do two ranks' dropout masks have
# in common?


# %%
def mask():
    join()
    torch.manual_seed(0)
    return nn.functional.dropout(torch.ones(10).cuda()).bool().int().tolist()


dp_lessons.launch(mask, 2)

# %% [markdown]
# Everything. So do their augmentations, and a diffusion model's noise: more ranks then bring less
# variety than they should. Yet some things **must** be equal, such as a random split of the data,
# or weights that no wrapper will broadcast. `torch.manual_seed` seeds the CPU's generator and every
# GPU's.

# %% [markdown] task="data-seeds-and-resume/seeds"
# Return the model that `make()` builds, with the same weights on every rank. Afterwards the ranks
# must draw different random numbers, on the CPU and on the GPU. The same `seed` must give the same
# weights and the same noise again, and another seed others.


# %% answer="data-seeds-and-resume/seeds"
def seeded(make, seed):
    torch.manual_seed(seed)
    return make()


# %% reference="data-seeds-and-resume/seeds"
def seeded(make: Callable[[], nn.Module], seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = make()
    torch.manual_seed(seed + 1 + dist.get_rank())
    return model


# %% wrong="data-seeds-and-resume/seeds" about="one seed a rank" mistake="different weights" edits="reference"
{"(seed)": "(seed + dist.get_rank())"}


# %% wrong="data-seeds-and-resume/seeds" about="the GPU only" mistake="same noise" edits="reference"
{
    "torch.manual_seed(seed + 1 + dist.get_rank())": (
        "torch.cuda.manual_seed(seed + 1 + dist.get_rank())"
    )
}


# %% wrong="data-seeds-and-resume/seeds" about="the rank only" mistake="ignores the seed" edits="reference"
{"seed + 1 + ": ""}


# %% right="data-seeds-and-resume/seeds" about="drawn seeds" edits="reference"
{
    "torch.manual_seed(seed + 1 + dist.get_rank())": (
        "torch.manual_seed(int(torch.randint(10**9, (64,))[dist.get_rank()]))"
    )
}


# %% [markdown]
# ## The loss that jumps
#
# Here is a job, and a checkpoint as most people first write it.

# %% role="setup" listing=true
from dp_lessons.lessons.data_seeds_and_resume import Training, dropout_net


# %%
class WeightsOnly(Training):
    def save(self, path):
        if dist.get_rank() == 0:
            torch.save(self.model.module.state_dict(), path)

    def load(self, path):
        self.model.module.load_state_dict(torch.load(path, map_location="cpu"))


# %% [markdown]
# **Predict:** it is stopped after 8 steps and restarted in new processes. Is step 9 the same as if
# it had never stopped?


# %% alt="Two loss curves that agree for 8 steps and part at the restart."
def life(kind, steps, load=None, save=None):
    rank = join()
    torch.manual_seed(0)
    x = torch.randn(24, 3)
    training = kind(dropout_net(), TensorDataset(x, x.sum(1, keepdim=True)))
    torch.manual_seed(1 + rank)
    if load:
        training.load(load)
    losses = [training.step() for _ in range(steps)]
    if save:
        training.save(save)
    return losses


def show_restart(kind):
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "checkpoint.pt")
        before = dp_lessons.launch(life, 2, kind, 8, None, path)[0]
        after = dp_lessons.launch(life, 2, kind, 8, path)[0]
    steps = range(1, 17)
    plt.figure(figsize=(6.5, 2.6))
    plt.plot(steps, dp_lessons.launch(life, 2, kind, 16)[0], "silver", lw=6, label="never stopped")
    plt.plot(steps, before + after, label="restarted")
    plt.axvline(8.5, color="grey", linestyle=":")
    plt.xlabel("training step")
    plt.ylabel("rank 0's loss")
    plt.legend()
    plt.show()


show_restart(WeightsOnly)

# %% [markdown]
# A checkpoint has to hold **everything that the next step reads**. Some of that is equal on all
# ranks, and some is each rank's own. `torch.cuda.get_rng_state()` and `set_rng_state` save and
# restore the generator of this rank's GPU. (A job that draws on the CPU, as for augmentation, needs
# `torch.get_rng_state()` too. This one does not.) `dist.all_gather_object(results, value)` is an
# all-gather for any Python value, into a list with one place for each rank.
#
# Jobs are also killed *while* they save. Renaming a file, with `os.replace`, either happens or does
# not. Writing one can stop halfway.

# %% [markdown] task="data-seeds-and-resume/resume"
# Every rank calls `save(path)`, between two steps. Later, in new processes, every rank builds a new
# `Resumable` and calls `load(path)`. Then `steps_done` and all further steps must be exactly those
# of a job that never stopped, even in the middle of a later epoch.
#
# Write with `torch.save`. If the job is killed in the middle of that call, the checkpoint that was
# saved to `path` before must still load.


# %% answer="data-seeds-and-resume/resume"
class Resumable(Training):
    def save(self, path):
        if dist.get_rank() == 0:
            torch.save({"model": self.model.module.state_dict()}, path)
        dist.barrier()

    def load(self, path):
        state = torch.load(path, map_location="cpu")
        self.model.module.load_state_dict(state["model"])


# %% reference="data-seeds-and-resume/resume"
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


# %% wrong="data-seeds-and-resume/resume" about="rank 0's generator" mistake="state is missing" edits="reference"
{'"][dist.get_rank()]': '"][0]'}


# %% wrong="data-seeds-and-resume/resume" about="no momentum" mistake="state is missing" edits="reference"
{'self.optimizer.load_state_dict(state["optimizer"])': ""}


# %% wrong="data-seeds-and-resume/resume" about="from the first batch" mistake="state is missing" edits="reference"
{"next(self.batches)": "pass"}


# %% wrong="data-seeds-and-resume/resume" about="in place" mistake="overwrites in place" edits="reference"
{".partial": ""}


# %% right="data-seeds-and-resume/resume" about="a file for each rank"
class Resumable(Training):
    def save(self, path):
        own = f"{path}.{dist.get_rank()}"
        parts = self.model.state_dict(), self.optimizer.state_dict()
        with open(own + "~", "wb") as file:
            torch.save((*parts, self.steps_done, torch.cuda.get_rng_state()), file)
        os.replace(own + "~", own)

    def load(self, path):
        model, optimizer, self.steps_done, rng = torch.load(f"{path}.{dist.get_rank()}")
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        self.batches = itertools.islice(self.batches, self.steps_done, None)
        torch.cuda.set_rng_state(rng)


# %% [markdown]
# When *your* class is right, its curve stays on the grey one.

# %% alt="The loss of the learner's own job across a restart, against one that never stopped."
show_restart(Resumable)

# %% [markdown]
# ## Remember
#
# For each piece of state, ask whether it should be **the same on all ranks or each rank's own**.
# Weights and the shuffle's seed are the same; items and noise are each rank's own. A checkpoint
# needs both kinds, and is written **under another name first**.
#
# ## Sources
#
# - `DistributedSampler.__iter__` in `torch/utils/data/distributed.py`, for the repeated items.
# - `help(IterableDataset)`, for workers, and `help(torch.manual_seed)`.
# - Further reading: `help(torch.distributed.checkpoint.save)`, in which every rank writes its part.
#
# Next: [16 · Out of memory](16_out_of_memory.ipynb)
