# %% [markdown]
# # 11 · Write DDP yourself
#
# "I start the same script on two GPUs, with the same model code. Why do I get two different
# models?" Because nothing connects the two. In this lesson you build the connection, so that
# `DistributedDataParallel` holds no surprises when it fails in the next seven.
#
# **You will be able to** write the three things that DDP does (a broadcast, hooks and buckets), and
# the all-reduce that they rest on. You need lesson 09.

# %% role="setup"
import dp_lessons

# %% role="setup"
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

dp_lessons.use_gpus(2)

# %% [markdown]
# ## Ranks and nodes
#
# Every job in this part of the course starts with `join`, and many train `small_net`. (`device_id`
# tells NCCL which GPU is this rank's.)

# %% role="setup" listing=true
from dp_lessons.lessons._jobs import join, small_net

# %% [markdown]
# A *node* is one machine, and `GROUP_RANK` is its number. **Predict:** with 4 ranks on 2 nodes,
# which GPU does rank 2 use?

# %% alt="Four ranks on two nodes. Ranks 0 and 2 each use cuda:0 of their own node."
from dp_lessons.render.diagram import diagram


def who_am_i():
    rank, node, gpu = join(), int(os.environ["GROUP_RANK"]), torch.cuda.current_device()
    return node * 3.8 + gpu * 1.6, 0, f"RANK {rank}\nLOCAL_RANK {gpu}\ncuda:{gpu}"


boxes = {f"rank {r}": box for r, box in enumerate(dp_lessons.launch(who_am_i, 4, nodes=2))}
boxes |= {f"node {n}": (n * 3.8 + 0.8, 1, f"node {n}") for n in (0, 1)}
diagram(boxes, [(f"node {r // 2}", f"rank {r}", "") for r in range(4)])

# %% [markdown]
# ## The symptom
#
# **Predict:** two ranks run this, each on its own data. At which of the three moments do they
# agree?


# %%
def unconnected():
    rank = join()
    torch.manual_seed(rank)  # as without a seed: each process gets other numbers
    model, seen = small_net().cuda(), {}
    seen["weight"] = model[2].bias.item()
    model(torch.randn(4, 3).cuda()).square().mean().backward()
    seen["gradient"] = model[2].bias.grad.item()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    seen["weight after the step"] = model[2].bias.item()
    return {name: round(value, 3) for name, value in seen.items()}


dp_lessons.launch(unconnected, 2)

# %% [markdown]
# At none. DataParallel copied the weights on every call. DDP relies on simple reasoning instead: if
# the ranks **start equal** and take **equal steps**, they stay equal. It takes two collectives:
#
# | Call | Afterwards, every rank's `tensor` holds |
# |:--|:--|
# | `dist.broadcast(tensor, src=0)` | Rank 0's values |
# | `dist.all_reduce(tensor)` | The sum over the ranks |
#
# Both work in place. Every rank must make the same calls in the same order, with tensors of
# matching shapes.
#
# ## Start alike

# %% [markdown] task="write-ddp/broadcast"
# Every function in this lesson runs in every rank, with the GPU chosen and the group joined. Each
# rank's `model` is on its GPU and has values of its own. Give all of them rank 0's: every
# parameter, frozen or not, and every buffer. The parameters must stay the same objects.


# %% answer="write-ddp/broadcast"
def copy_from_rank_0(model):
    raise NotImplementedError


# %% reference="write-ddp/broadcast"
def copy_from_rank_0(model: nn.Module) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        dist.broadcast(tensor.detach(), src=0)


# %% wrong="write-ddp/broadcast" about="parameters only" mistake="misses some" edits="reference"
{"(*model.parameters(), *model.buffers())": "model.parameters()"}


# %% wrong="write-ddp/broadcast" about="the state dict" mistake="misses some" edits="reference"
{"(*model.parameters(), *model.buffers())": "model.state_dict().values()"}


# %% wrong="write-ddp/broadcast" about="from the last rank" edits="reference"
{"src=0": "src=dist.get_world_size() - 1"}


# %% right="write-ddp/broadcast" about="as objects"
def copy_from_rank_0(model):
    own = [each.data for each in (*model.buffers(), *model.parameters())]
    dist.broadcast_object_list(box := [each.cpu() for each in own])
    for target, value in zip(own, box):
        target.copy_(value)


# %% [markdown]
# That is what DDP's constructor does. And lesson 01's unregistered tensor? It is neither a
# parameter nor a buffer, so each rank keeps its own.
#
# ## Take equal steps
#
# DDP does not wait for `backward` to end. The last layer's gradient is ready first, and can travel
# while the others are computed. A *hook* tells you when:

# %%
net = small_net()
for name, parameter in net.named_parameters():
    parameter.register_post_accumulate_grad_hook(
        lambda p, name=name: print(f"{name:9} has its .grad, of shape {tuple(p.grad.shape)}")
    )
net(torch.randn(4, 3)).sum().backward()

# %% [markdown] task="write-ddp/hooks"
# `average_gradients` is called once. After every later `backward`, each trainable parameter's
# `.grad` must be what DDP would leave there: the **mean** over the ranks. Some parameters are
# frozen, and a `backward` may follow another with no `zero_grad` between them. Do not use DDP.


# %% answer="write-ddp/hooks"
def average_gradients(model):
    raise NotImplementedError


# %% reference="write-ddp/hooks"
def average_gradients(model: nn.Module) -> None:
    """What is already in `.grad` is equal on all ranks, so averaging it again does no harm."""

    def average(parameter: Tensor) -> None:
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)

    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(average)


# %% wrong="write-ddp/hooks" about="the sum" mistake="sums" edits="reference"
{"dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)": "dist.all_reduce(parameter.grad)"}


# %% wrong="write-ddp/hooks" about="a copy" mistake="not averaged" edits="reference"
{"parameter.grad,": "parameter.grad.clone(),"}


# %% wrong="write-ddp/hooks" about="DDP itself" mistake="uses DDP"
def average_gradients(model):
    nn.parallel.DistributedDataParallel(model)


# %% right="write-ddp/hooks" about="hooks on the incoming gradient"
def average_gradients(model):
    def mean(gradient):
        gradient = gradient.contiguous() / dist.get_world_size()
        dist.all_reduce(gradient)
        return gradient

    for p in filter(lambda p: p.requires_grad, model.parameters()):
        p.register_hook(mean)


# %% [markdown]
# Here is a run with *your* two functions. Each rank has a lane, time runs downwards, and a bar
# across lanes is a collective. Once both are right, no gap opens between the ranks' weights.


# %%
def connected():
    rank = join()
    torch.manual_seed(rank)
    model = small_net().cuda()
    try:
        copy_from_rank_0(model)
        average_gradients(model)
    except NotImplementedError:
        pass  # then the picture shows the unconnected job
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(4, 3).cuda()).square().mean().backward()
        optimizer.step()


dp_lessons.trace_ranks(connected, 2)

# %% [markdown]
# ## Buckets
#
# Each collective has a fixed cost, however small its tensor, and a real model has hundreds of
# parameters. So DDP copies gradients into flat *buckets*, of 25 MiB unless you say otherwise, and
# makes one call for each bucket.

# %% [markdown] task="write-ddp/buckets"
# Replace each of `gradients`, in place, with its mean over the ranks. Go through them in order,
# and put as many into one collective call as fit in `limit` numbers. A gradient that is larger than
# `limit` travels alone. They are all float32, of any shape.


# %% answer="write-ddp/buckets"
def average_in_buckets(gradients, limit):
    for gradient in gradients:
        dist.all_reduce(gradient)
        gradient /= dist.get_world_size()


# %% reference="write-ddp/buckets"
def average_in_buckets(gradients: list[Tensor], limit: int) -> None:
    buckets: list[list[Tensor]] = []
    for gradient in gradients:
        if not buckets or sum(each.numel() for each in buckets[-1]) + gradient.numel() > limit:
            buckets.append([])
        buckets[-1].append(gradient)
    for bucket in buckets:
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat, dist.ReduceOp.AVG)
        parts = flat.split([gradient.numel() for gradient in bucket])
        for gradient, part in zip(bucket, parts, strict=True):
            gradient.copy_(part.view_as(gradient))


# %% wrong="write-ddp/buckets" about="one bucket" mistake="bucket too large" edits="reference"
{"> limit": "> 10**9"}


# %% wrong="write-ddp/buckets" about="never full" mistake="too many calls" edits="reference"
{"> limit": ">= limit"}


# %% wrong="write-ddp/buckets" about="rebinds" mistake="not copied back" edits="reference"
{"gradient.copy_(": "gradient = ("}


# %% right="write-ddp/buckets" about="sum and divide" edits="reference"
{", dist.ReduceOp.AVG)": "); flat /= dist.get_world_size()"}


# %% [markdown]
# ## Inside all-reduce
#
# DataParallel sends every gradient to GPU 0, whose load grows with each GPU that you add. A *ring*
# has no centre. Each rank only sends to the next and receives from the one before:

# %% role="setup" listing=true
from dp_lessons.lessons.write_ddp import pass_on

# %% [markdown]
# With `n` ranks, cut the tensor into `n` chunks. Then:
#
# 1. For `n - 1` steps, each rank passes one chunk on, and **adds** the one that arrives to its own
#    copy of that chunk. In the next step it passes on this sum. Now each rank has one finished
#    chunk.
# 2. For `n - 1` more steps the finished chunks go round, and are **copied**.
#
# Here is the path of chunk 0 in the first half. Each other chunk does the same, from another start.

# %% alt="A ring of four ranks. Chunk 0 collects one more rank's part at each hop, from rank 0 to rank 3."
corners = [(0, 1.4), (3, 1.4), (3, 0), (0, 0)]
sums = [" + ".join("abcd"[: r + 1]) for r in range(4)]
diagram(
    {f"{r}": (*corners[r], f"rank {r}\nchunk 0: {sums[r]}") for r in range(4)},
    [(f"{r}", f"{r + 1}", f"step {r}") for r in range(3)],
    dashed=[("3", "0", "second half")],
)

# %% [markdown]
# Of a tensor of `L` numbers, each rank sends `2 * (n - 1) * L / n`. That is less than `2 * L`
# **however many ranks there are**.

# %% [markdown] task="write-ddp/ring"
# Replace the 1-dimensional `tensor`, in place, with its sum over the ranks, using only `pass_on`
# (or sends and receives of your own). The starter gets the sum right and sends too much: a rank may
# send at most `2 * (n - 1) * ceil(L / n)` numbers. `L` need not divide by `n`, and may be smaller.


# %% answer="write-ddp/ring"
def ring_all_reduce(tensor):
    outgoing = tensor.clone()
    for _ in range(dist.get_world_size() - 1):
        incoming = torch.empty_like(tensor)
        pass_on(outgoing, incoming)
        tensor += incoming
        outgoing = incoming


# %% reference="write-ddp/ring"
def ring_all_reduce(tensor: Tensor) -> None:
    """In both halves, a rank passes on the chunk that it received in the step before."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    chunks = tensor.tensor_split(ranks)
    for step in range(2 * (ranks - 1)):
        target = chunks[(rank - step - 1) % ranks]
        arrived = torch.empty_like(target)
        pass_on(chunks[(rank - step) % ranks], arrived)
        target.copy_(target + arrived if step < ranks - 1 else arrived)


# %% wrong="write-ddp/ring" about="half way" edits="reference"
{"2 * (ranks - 1)": "ranks - 1"}


# %% wrong="write-ddp/ring" about="on a copy" mistake="not in place" edits="reference"
{"tensor.tensor_split": "tensor.clone().tensor_split"}


# %% wrong="write-ddp/ring" about="torch's own" mistake="calls a collective"
def ring_all_reduce(tensor):
    dist.all_reduce(tensor)


# %% right="write-ddp/ring" about="padded to equal chunks"
def ring_all_reduce(tensor):
    r, n = dist.get_rank(), dist.get_world_size()
    rows = F.pad(tensor, (0, -len(tensor) % n)).view(n, -1)
    got = torch.empty_like(rows[0])
    for s in range(n - 1):
        pass_on(rows[(r - s) % n], got)
        rows[(r - s - 1) % n] += got
    for s in range(n - 1):
        pass_on(rows[(r + 1 - s) % n], got)
        rows[(r - s) % n] = got
    tensor.copy_(rows.flatten()[: len(tensor)])


# %% [markdown]
# *Your* ring, with 12 numbers on 3 ranks:


# %%
def twelve_numbers():
    join()
    ring_all_reduce(torch.ones(12).cuda())


ring = dp_lessons.trace_ranks(twelve_numbers, 3)
sent = sum(call["numbers"] for call in ring.collectives(rank=0) if call["kind"] == "send")
print(f"Rank 0 sent {sent} numbers, with a budget of 16.")
ring

# %% [markdown]
# ## Remember
#
# DDP **broadcasts the weights once**, and then **averages gradients in hooks**, a bucket at a time.
# It never compares the weights again. So each of its failures is of one of two kinds: the ranks'
# calls do not match, and they hang (lesson 12); or something gets past the hooks, and they drift
# (lesson 13).
#
# ## Sources
#
# - `help(torch.nn.parallel.DistributedDataParallel)`, for the broadcast and `bucket_cap_mb`.
# - `help(torch.Tensor.register_post_accumulate_grad_hook)` and `help(dist.batch_isend_irecv)`.
# - Further reading: `torch/csrc/distributed/c10d/reducer.cpp` in PyTorch's repository, which has
#   DDP's hooks and buckets.
#
# Next: [12 · The hang](12_the_hang.ipynb)
