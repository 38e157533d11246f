# %% [markdown]
# # 18 · Final
#
# You have inherited a job that trains a small transformer under DDP. It has run for months without
# an error. Somebody has now trained the same model on one GPU, and got other numbers.
#
# **You will be able to** take a job that you did not write, find its faults with no list of them,
# and leave behind a test that catches the next one. Allow about an hour.

# %% role="setup"
import dp_lessons

# %% role="setup"
import copy
import os
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from dp_lessons.lessons.final import TinyTransformer, sentences, sound_step

dp_lessons.use_gpus(2)

# %% [markdown]
# ## The job
#
# `TinyTransformer` predicts each next word, and has no fault. A sentence is a row of words, padded
# with `-100`.

# %%
sentences(4, seed=0)

# %% role="setup" listing=true
from dp_lessons.lessons._inherited_job import InheritedJob
from dp_lessons.lessons._jobs import join

# %% [markdown]
# ## The symptom
#
# `on_one_device` is the training that was meant. `on_ranks` gives the same batches to the job.
# **Predict:** at which step do the weights first differ?


# %% alt="Held-out loss over 16 steps. The inherited job's curve leaves the one-device curve after a few steps."
batches, held_out = sentences(128, seed=1).split(8), sentences(64, seed=2)


def loss_of(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).transpose(1, 2), rows[:, 1:])


def on_one_device():
    torch.manual_seed(0)
    model, curve = TinyTransformer(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for step, batch in enumerate(batches):
        model.embed.requires_grad_(step >= 8)  # an epoch has 8 steps
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        curve.append(loss_of(model, held_out).item())
    return curve


def on_ranks(kind):
    rank = join()
    torch.manual_seed(0)
    job, curve = kind(TinyTransformer()), []
    for step, batch in enumerate(batches):
        if step % 8 == 0:
            job.start_epoch(step // 8)
        job.step(batch.chunk(2)[rank].cuda())
        with torch.no_grad():
            curve.append(loss_of(job.net, held_out.cuda()).item())
    return curve


def compare(kind):
    steps = range(1, len(batches) + 1)
    plt.figure(figsize=(6.5, 2.8))
    plt.plot(steps, on_one_device(), "silver", linewidth=6, label="one device")
    for rank, curve in enumerate(dp_lessons.launch(on_ranks, 2, kind)):
        plt.plot(steps, curve, ["-", "--"][rank], label=f"{kind.__name__}, rank {rank}")
    plt.xlabel("training step")
    plt.ylabel("held-out loss")
    plt.legend()
    plt.show()


compare(InheritedJob)

# %% [markdown]
# At the very first step, though the curves take several steps to show it. Curves are a poor test.
#
# ## Repair it
#
# This is how the job is really run. Use it with the tools that you know, in a cell of your own:
# `dp_lessons.diagnose_ranks(whole_run, 2, InheritedJob)`. No tool knows which loss was meant, so
# read the code as well.


# %%
def whole_run(kind):
    join()
    job = kind(TinyTransformer())
    for epoch in range(3):
        job.start_epoch(epoch)
        for batch in job.batches(sentences(32, seed=1), epoch):
            job.step(batch)
    return job.validate(sentences(21, seed=2))


# %% [markdown] task="final/repair"
# Override whatever you need, and keep the constructor's arguments. On any number of ranks and
# nodes:
#
# - `step(batch)` is given this rank's rows. It makes the step that `on_one_device` makes on all the
#   ranks' rows together, with the gradient clipped to `max_norm`.
# - The embedding is frozen in epoch 0, and trains from `start_epoch(1)` on.
# - `batches(data, epoch)` gives this rank's batches of 4 rows. Together the ranks see each row once
#   (the rows divide evenly), in a new order in each epoch.
# - `validate(data)` returns, on every rank, the mean loss over the real words of all of `data`,
#   whose rows need not divide evenly.
#
# There are five parts, and each earns 2 points by itself.


# %% answer="final/repair"
class Job(InheritedJob):
    def step(self, batch):
        super().step(batch)


# %% reference="final/repair"
class Job(InheritedJob):
    def start_epoch(self, epoch: int) -> None:
        if epoch == 1:
            self.net.embed.requires_grad_(True)
            self.model = DistributedDataParallel(self.net)

    def batches(self, data: Any, epoch: int) -> list[Tensor]:
        sampler: DistributedSampler = DistributedSampler(data)
        sampler.set_epoch(epoch)
        return [batch.cuda() for batch in DataLoader(data, 4, sampler=sampler)]

    def step(self, batch: Tensor) -> None:
        words = (batch[:, 1:] != -100).sum()
        dist.all_reduce(words)
        self.optimizer.zero_grad()
        for piece in batch.chunk(2):
            (self.loss(self.model, piece, "sum") * dist.get_world_size() / words).backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), self.max_norm)
        self.optimizer.step()

    @torch.no_grad()
    def validate(self, data: Any) -> float:
        mine = data[dist.get_rank() :: dist.get_world_size()].cuda()
        totals = torch.stack([self.loss(self.net, mine, "sum"), (mine[:, 1:] != -100).sum()])
        dist.all_reduce(totals)
        return (totals[0] / totals[1]).item()


# %% wrong="final/repair" about="the same order" mistake="a fault remains" edits="reference"
{"sampler.set_epoch(epoch)": "pass"}


# %% wrong="final/repair" about="the old wrapper" mistake="a fault remains" edits="reference"
{"self.model = DistributedDataParallel(self.net)": "pass"}


# %% wrong="final/repair" about="this rank's words" mistake="a fault remains" edits="reference"
{"dist.all_reduce(words)": "words *= 2"}


# %% right="final/repair" about="in one piece, validated everywhere" edits="reference"
{"batch.chunk(2)": "[batch]", "data[dist.get_rank() :: dist.get_world_size()]": "data"}


# %% [markdown]
# When *your* steps are right, both ranks' curves lie on the grey one.

# %% alt="Held-out loss of the learner's own job on two ranks, against one device."
compare(Job)

# %% [markdown]
# ## Never again
#
# Your team has a function `step(model, optimizer, x, y)`, which people keep changing. Every rank
# calls it with an equal, unwrapped model and the **same whole batch**, all on the rank's GPU. It
# shares out the rows itself. It promises the result of
#
# ```python
# optimizer.zero_grad()
# F.mse_loss(model(x), y).backward()
# optimizer.step()
# ```
#
# on one device, for any model without dropout or batch statistics, and any batch with at least one
# row for each rank. `sound_step` keeps that promise.

# %% [markdown] task="final/regression-test"
# Write its test, which runs in every rank with the group joined. For a correct `step` it must raise
# nothing. For a faulty one it must raise `AssertionError` on at least one rank. You are not shown
# the faults. Each changes some gradients, of weights or of biases, by a tenth or more. Each of
# these kinds earns 2 points:
#
# - wrong on **all ranks alike**;
# - wrong on **one rank only**;
# - wrong only for **uneven batches**, whose rows do not divide between the ranks;
# - wrong only in **later steps** of one optimizer, from the third on, and perhaps in just that one.


# %% answer="final/regression-test"
def test_step(step):
    model = nn.Linear(3, 1).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step(model, optimizer, torch.ones(12, 3).cuda(), torch.ones(12, 1).cuda())
    assert model.weight.isfinite().all()


# %% reference="final/regression-test"
def test_step(step: Callable[..., None]) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).cuda()
    twin = copy.deepcopy(model)
    optimizer, twins_optimizer = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, twin))
    for rows in range(dist.get_world_size(), dist.get_world_size() + 5):
        x, y = torch.randn(rows, 3).cuda(), torch.randn(rows, 2).cuda()
        step(model, optimizer, x, y)
        twins_optimizer.zero_grad()
        F.mse_loss(twin(x), y).backward()
        twins_optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


# %% wrong="final/regression-test" about="even batches" mistake="misses uneven batches" edits="reference"
{"range(dist.get_world_size(), dist.get_world_size() + 5)": "[12] * 5"}


# %% wrong="final/regression-test" about="two steps" mistake="misses later steps" edits="reference"
{"range(dist.get_world_size(), dist.get_world_size() + 5)": "[12, 13]"}


# %% wrong="final/regression-test" about="always fails" mistake="false alarm"
def test_step(step):
    assert False


# %% right="final/regression-test" about="compares the gradients at each step"
def test_step(step):
    torch.manual_seed(1)
    model = nn.Linear(4, 6).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(4):
        x, y = torch.randn(7, 4).cuda(), torch.randn(7, 6).cuda()
        wanted = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
        step(model, optimizer, x, y)
        for p, gradient in zip(model.parameters(), wanted):
            assert torch.allclose(p.grad, gradient, atol=1e-5)


# %% [markdown]
# ## Remember
#
# Ask three questions of any job. Do the ranks make **the same calls**? Do they hold **the same
# model**? Is it **the model that one device would train**? A hang answers the first by itself. The
# other two need a test, and all three can be answered before you rent a GPU:
#
# ```
# dp-lessons diagnose --ranks 2 --steps 20 train.py
# ```
#
# ## Sources
#
# - Lessons [09](09_moving_to_ddp.ipynb), [13](13_silent_drift.ipynb),
#   [14](14_the_wrong_average.ipynb) and [15](15_data_seeds_and_resume.ipynb), and their sources.
# - Further reading: `help(torch.testing.assert_close)`.
