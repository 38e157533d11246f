# %% [markdown]
# # 12 · The hang
#
# "Training is fine for one epoch. Then it stops, with no error, and every GPU shows 100%." After
# ten minutes NCCL gives up, and names a collective that looks innocent.
#
# **You will be able to** find the rank and the line behind a hang, and write safe forms of the four
# things that most often cause one: early stopping, uneven data, skipped batches and gathered
# results.
#
# This lesson always simulates its GPUs. Real ones would really wait for ten minutes.

# %% role="setup"
import dp_lessons

# %% role="setup"
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

dp_lessons.use_gpus(2, simulate=True)

# %% role="setup" listing=true
from dp_lessons.lessons._jobs import join, small_net

# %% [markdown]
# ## The symptom
#
# Rank 0 validates while the others wait at a `barrier`, a collective that carries no data.
# **Predict:** the validation has no `backward`. Does it need the other ranks?


# %%
def validates_on_rank_0():
    rank = join()
    model = DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(3), small_net()).cuda())
    model(torch.randn(4, 3).cuda()).sum().backward()
    if rank == 0:
        with torch.no_grad():
            model.eval()(torch.randn(4, 3).cuda())
    dist.barrier()


with dp_lessons.expect_error():
    dp_lessons.launch(validates_on_rank_0, 2)

# %% [markdown]
# ## Look inside
#
# The simulator sees who waits for whom, and stops at once. NCCL does not look. It pairs each rank's
# first collective with the others' first, the second with the second, and so on, whatever lines
# they came from.

# %%
dp_lessons.trace_ranks(validates_on_rank_0, 2)

# %% [markdown]
# Here lesson 02's buffers come back. DDP keeps buffers equal by broadcasting rank 0's
# as `forward` begins, so **a call of the wrapper can be a collective**. Validate through
# `model.module`, or on every rank. Building the wrapper and calling `backward` are collectives too.
#
# ## On a real cluster
#
# There, two of torch's own tools help. `TORCH_DISTRIBUTED_DEBUG=DETAIL` compares the ranks' calls
# before each collective, at some cost in speed. The *flight recorder* costs almost nothing: each
# rank remembers its last `TORCH_FR_BUFFER_SIZE` collectives, and NCCL can dump them when it times
# out. Here are real records from three ranks, of which the last has made one call too few. They use
# *gloo*, torch's library for CPU tensors, whose records look like NCCL's.

# %%
from dp_lessons.lessons.the_hang import flight_dumps


def falls_behind():
    for size in (10, 20):
        dist.all_reduce(torch.ones(size))
    if dist.get_rank() != 2:
        dist.all_reduce(torch.ones(30), async_op=True)  # starts the call, and does not wait


for rank, dump in enumerate(flight_dumps(falls_behind, 3)):
    print(f"rank {rank}", *dump, sep="\n  ")

# %% [markdown] task="the-hang/culprit"
# `dumps` has one such list for each of three or more ranks. Exactly one rank has gone wrong: at
# some `collective_seq_id` its call has another name or other sizes than the rest, or it never made
# that call. Return `(rank, collective_seq_id)` for the **first** such call.
#
# Old entries drop out, so the lists may start at different numbers. They may end at different
# numbers too, since a rank can queue more calls while it waits.


# %% answer="the-hang/culprit"
def culprit(dumps):
    raise NotImplementedError


# %% reference="the-hang/culprit"
def culprit(dumps: list[list[dict[str, Any]]]) -> tuple[int, int]:
    """The rank that first departs from the others, and the number of that collective."""
    calls = [
        {e["collective_seq_id"]: (e["profiling_name"], e["input_sizes"]) for e in dump}
        for dump in dumps
    ]
    for number in range(max(map(min, calls)), max(map(max, calls)) + 1):
        made = [own.get(number) for own in calls]
        for rank, call in enumerate(made):
            if made.count(call) == 1:
                return rank, number
    raise ValueError("No single rank departs from the others.")


# %% wrong="the-hang/culprit" about="the rank that is furthest behind"
def culprit(dumps):
    last = [dump[-1]["collective_seq_id"] for dump in dumps]
    return last.index(min(last)), min(last) + 1


# %% wrong="the-hang/culprit" about="names only" edits="reference"
{', e["input_sizes"])': ",)"}


# %% right="the-hang/culprit" about="a majority vote"
def culprit(dumps):
    number = max(dump[0]["collective_seq_id"] for dump in dumps)
    while True:
        calls = [str([e for e in d if e["collective_seq_id"] == number]) for d in dumps]
        if len(set(calls)) > 1:
            return [calls.index(min(calls, key=calls.count)), number]
        number += 1


# %% [markdown]
# ## Decide together
#
# Every cure in this lesson follows one rule: **if a condition can differ between ranks, share it
# before you branch on it**. NCCL carries only GPU tensors, so a flag travels as one:
# `torch.tensor(flag, device="cuda")`.

# %% [markdown] task="the-hang/stop"
# From here on your functions run in every rank, with the group joined. `model` is already a DDP
# wrapper, and `batches` are this rank's own, on its GPU.
#
# Only rank 0 may call `is_done(step)`. Every rank must stop right after the first step for which
# it says yes.


# %% answer="the-hang/stop"
def fit(model, batches, is_done):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        if dist.get_rank() == 0 and is_done(step):
            break


# %% reference="the-hang/stop"
def fit(model: Any, batches: Any, is_done: Callable[[int], bool]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        stop = torch.tensor(dist.get_rank() == 0 and is_done(step), device="cuda")
        dist.broadcast(stop, src=0)
        if stop:
            break


# %% wrong="the-hang/stop" about="all ask" mistake="all ask" edits="starter"
{"dist.get_rank() == 0 and ": ""}


# %% wrong="the-hang/stop" about="tells only when it stops" mistake="a rank waits for ever" edits="reference"
{"dist.broadcast(stop, src=0)": "if stop: dist.broadcast(stop, src=0)"}


# %% wrong="the-hang/stop" about="never stops" mistake="wrong number of steps" edits="reference"
{"break": "pass"}


# %% right="the-hang/stop" about="a sum" edits="reference"
{"dist.broadcast(stop, src=0)": "dist.all_reduce(stop := stop.int())"}


# %% [markdown]
# A run of *your* `fit`:


# %%
def stops_early():
    join()
    batches = [(torch.randn(4, 3).cuda(), torch.randn(4, 1).cuda())] * 6
    fit(DistributedDataParallel(small_net().cuda()), batches, lambda step: step == 2)


dp_lessons.trace_ranks(stops_early, 2)

# %% [markdown]
# ## One rank runs out of data
#
# If one rank has a batch more, its last `backward` has no partner. You could cut every rank to the
# shortest, and lose data. Or use `with model.join():` around the whole loop. (That is a method of
# the wrapper, and not our function `join`.) A rank that has finished then goes on answering DDP's
# collectives with zeros, and at the end all ranks get the weights of one that trained longest. It
# answers for DDP only, not for collectives of your own.

# %% [markdown] task="the-hang/uneven"
# The ranks have different numbers of batches. Train on all of them. Each step's gradient is the sum
# over the ranks that still have data, divided by the number of **all** ranks, which is what
# `model.join()` does by default. Every rank must end with the same weights.


# %% answer="the-hang/uneven"
def train_all(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()


# %% reference="the-hang/uneven"
def train_all(model: Any, batches: Any) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for x, y in batches:
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()


# %% wrong="the-hang/uneven" about="cut to the shortest" mistake="drops batches" edits="starter"
{
    "    for x, y in batches:": (
        '    n = torch.tensor(len(batches), device="cuda")\n'
        "    dist.all_reduce(n, dist.ReduceOp.MIN)\n"
        "    for x, y in batches[: int(n)]:"
    )
}


# %% wrong="the-hang/uneven" about="by the ranks left" edits="reference"
{"join()": "join(divide_by_initial_world_size=False)"}


# %% right="the-hang/uneven" about="zero losses"
def train_all(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    n = torch.tensor(len(batches), device="cuda")
    dist.all_reduce(n, dist.ReduceOp.MAX)
    for step in range(int(n)):
        x, y = batches[min(step, len(batches) - 1)]
        optimizer.zero_grad()
        (F.mse_loss(model(x), y) * (step < len(batches))).backward()
        optimizer.step()


# %% [markdown]
# ## One rank meets a NaN
#
# Say that one rank skips a bad batch. If the model has buffers, the ranks' calls stop matching at
# once. If not, that rank's *next* `backward` is paired with the others' current one, and the job
# hangs at the end of the epoch, far from the cause.

# %% [markdown] task="the-hang/skip"
# If the loss is NaN or infinite on **any** rank, no rank may change its weights or its optimizer's
# state. Otherwise make the step. Return, on every rank, whether the step was made.


# %% answer="the-hang/skip"
def safe_step(model, optimizer, x, y):
    loss = F.mse_loss(model(x), y)
    if not loss.isfinite():
        return False
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return True


# %% reference="the-hang/skip"
def safe_step(model: Any, optimizer: Any, x: Tensor, y: Tensor) -> bool:
    """Steps unless some rank's loss is not finite. Returns whether it stepped."""
    loss = F.mse_loss(model(x), y)
    bad_ranks = (~loss.isfinite()).int()
    dist.all_reduce(bad_ranks)
    if bad_ranks:
        return False
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return True


# %% wrong="the-hang/skip" about="NaN only" mistake="misses a bad batch" edits="reference"
{"~loss.isfinite()": "loss.isnan()"}


# %% wrong="the-hang/skip" about="a step with zeros" mistake="steps anyway" edits="reference"
{
    "        return False": (
        "        optimizer.zero_grad(set_to_none=False)\n"
        "        optimizer.step()\n"
        "        return False"
    )
}


# %% right="the-hang/skip" about="adds the losses up" edits="reference"
{"(~loss.isfinite()).int()": "loss.detach().clone()", "if bad_ranks": "if not bad_ranks.isfinite()"}


# %% [markdown]
# ## The same call, with different shapes
#
# `dist.all_gather(parts, tensor)` fills the list `parts` with every rank's `tensor`. **Predict:**
# what if the ranks have kept different numbers of rows, and each makes `parts` in its own size?


# %%
def ragged():
    rows = torch.ones(3 + join(), 2).cuda()
    dist.all_gather([torch.empty_like(rows) for _ in range(2)], rows)


with dp_lessons.expect_error():
    dp_lessons.launch(ragged, 2)

# %% [markdown] task="the-hang/ragged"
# Return, on every rank and on its own GPU, all the ranks' `rows` joined along dimension 0 in the
# order of the ranks. Only that dimension differs, and it may be 0. Keep the dtype. No gradient is
# needed.


# %% answer="the-hang/ragged"
def gather_rows(rows):
    parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, rows)
    return torch.cat(parts)


# %% reference="the-hang/ragged" listing=true
from dp_lessons.fixes.the_hang import gather_rows


# %% wrong="the-hang/ragged" about="keeps the padding" mistake="wrong rows" edits="reference"
{"part[:count]": "part"}


# %% wrong="the-hang/ragged" about="drops rows of zeros" mistake="wrong rows" edits="reference"
{"part[:count]": "part[part.view(len(part), -1).any(1)]"}


# %% right="the-hang/ragged" about="as objects"
def gather_rows(rows):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, rows.cpu())
    return torch.cat(parts).to(rows.device)


# %% [markdown]
# For a job of your own, `diagnose_ranks` names the lines. From a terminal it is
# `dp-lessons diagnose --ranks 2 train.py`.

# %%
dp_lessons.diagnose_ranks(validates_on_rank_0, 2)

# %% [markdown]
# ## Remember
#
# Every rank must make **the same collectives, in the same order, with matching shapes**, and DDP
# makes some for you. Look at each `if`, `break` and `continue`, and ask whether all ranks are sure
# to go the same way. If not, **share the condition first**.
#
# ## Sources
#
# - `help(dist.init_process_group)`, for NCCL's time-out.
# - `help(DistributedDataParallel.join)`, and `_pre_forward` in `torch/nn/parallel/distributed.py`.
# - Further reading: `torch/distributed/flight_recorder/`, torch's own reader of these dumps.
#
# Next: [13 · Silent drift](13_silent_drift.ipynb)
