# %% [markdown]
# # 00 · How DataParallel works
#
# `model = nn.DataParallel(model)`: one line, and your model runs on every GPU. It is so little to
# type that few people ask what it does. Every bug in this course follows from the answer, and the
# answer fits in four words: **scatter, replicate, apply, gather**.
#
# First, some honesty. **PyTorch recommends `DistributedDataParallel` (DDP)**, even on one machine,
# and lesson 09 takes you there. But DataParallel is not deprecated (as of torch 2.15), a great deal
# of research code uses it, and its failures show you what a `Module` really is.
#
# **You will be able to** say what each of the four steps does, predict a batch's shards, and write
# DataParallel's `forward` yourself.

# %% role="setup"
import dp_lessons

# %% role="setup"
import torch
from torch import Tensor, nn
from torch.nn.parallel import gather, parallel_apply, replicate, scatter

dp_lessons.use_gpus(2)

# %% [markdown]
# That line says whether your GPUs are real or simulated. Either way, everything below is ordinary
# PyTorch, and DataParallel is the one that torch ships.
#
# ## One call
#
# This module notes what it is given. **Predict:** we call it once with 6 rows. How many times does
# `forward` run?


# %% role="setup"
class Reporter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)
        self.notes = []

    def forward(self, x):
        self.notes.append(f"{len(x)} rows on {x.device}, weight on {self.linear.weight.device}")
        return self.linear(x)


# %%
model = Reporter().cuda()
wrapped = nn.DataParallel(model, device_ids=[0, 1])
out = wrapped(torch.randn(6, 3).cuda())

print(*sorted(model.notes), sep="\n")
print(f"output: {tuple(out.shape)} on {out.device}")

# %% [markdown]
# Twice, at the same time, in two threads. `dp_lessons.trace` makes one real call and draws it, with
# one lane for each GPU. You will be reading these pictures all through the course.

# %%
wrapped = nn.DataParallel(nn.Linear(3, 2).cuda(), device_ids=[0, 1])
dp_lessons.trace(wrapped, torch.randn(6, 3).cuda())

# %% [markdown]
# 1. **Scatter** cuts every tensor argument along dimension 0 into *shards*, one for each GPU.
# 2. **Replicate** builds a *replica* of your module on each GPU. It does so on every call.
# 3. **Apply** runs each replica on its shard, each in a thread.
# 4. **Gather** joins the outputs on the first GPU. The replicas are thrown away.
#
# ## The way back
#
# All four are differentiable, so `backward()` goes through them in reverse. Here the output is
# `w * x`, so each replica's gradient is the sum of its shard. **Predict:** does your module get the
# sum of the replicas' gradients, or their mean?

# %% alt="The backward pass. The loss's gradient is cut for two replicas, whose gradients 3 and 7 add up to 10 in the module."
from dp_lessons.render.diagram import diagram

line, found = nn.Linear(1, 1, bias=False).cuda(), {}


def note_gradient(replica, args):
    replica.weight.register_hook(lambda grad: found.update({grad.get_device(): grad.item()}))


line.register_forward_pre_hook(note_gradient)
nn.DataParallel(line, [0, 1])(torch.tensor([[1.0], [2], [3], [4]]).cuda()).sum().backward()

boxes = {"loss": (0, 0.6, "loss\non GPU 0")}
boxes |= {f"{i}": (2.2, 1.2 - 1.2 * i, f"replica {i}\ngradient {found[i]:g}") for i in (0, 1)}
boxes["yours"] = (4.6, 0.6, f"your module\nweight.grad {line.weight.grad.item():g}")
diagram(boxes, [link for i in "01" for link in [("loss", i, "cut"), (i, "yours", "add")]])

# %% [markdown]
# The sum, which is just what one GPU would have found for the whole batch.
#
# ## Scatter
#
# Shards are cut by `Tensor.chunk`: each gets `rows / GPUs` rows, **rounded up**, until the rows run
# out.

# %% [markdown] only="lab"
# Here is your first exercise. Edit the first cell, run it, then run the check under it. If you are
# stuck, the check offers hints.

# %% [markdown] task="how-dataparallel-works/shards"
# Replace each `...` with the list of shard sizes. For 6 rows on 2 GPUs it would be `[3, 3]`. Leave
# out any GPU that gets nothing.

# %% answer="how-dataparallel-works/shards"
shards = {
    "7 rows on 2 GPUs": ...,
    "8 rows on 3 GPUs": ...,
    "5 rows on 4 GPUs": ...,
    "9 rows on 4 GPUs": ...,
}


# %% reference="how-dataparallel-works/shards"
shards = {
    "7 rows on 2 GPUs": [4, 3],
    "8 rows on 3 GPUs": [3, 3, 2],
    "5 rows on 4 GPUs": [2, 2, 1],  # 5 / 4 rounds up to 2, and the rows run out early
    "9 rows on 4 GPUs": [3, 3, 3],
}


# %% wrong="how-dataparallel-works/shards" about="dealt like cards" mistake="mispredicts 5 rows on 4 GPUs" edits="reference"
{"[2, 2, 1]": "[2, 1, 1, 1]"}


# %% right="how-dataparallel-works/shards" about="tuples" edits="reference"
{"[": "(", "]": ")"}


# %% [markdown]
# To see one of those, we borrow four simulated GPUs for the length of a `with` block.

# %%
with dp_lessons.simulated_gpus(4):
    picture = dp_lessons.trace(nn.DataParallel(nn.Linear(3, 2).cuda()), torch.randn(5, 3).cuda())
picture

# %% [markdown]
# Shards can be uneven, and a GPU can get nothing even when there are more rows than GPUs. This
# often happens first in the last batch of an epoch.
#
# ## Replicate
#
# A replica is built on every call, so it is built as cheaply as possible.

# %% role="setup" listing=true
from dp_lessons.lessons.how_dataparallel_works import Belongings

# %% [markdown] task="how-dataparallel-works/replicas"
# `Belongings().cuda()` is replicated on GPUs 0 and 1. For each attribute, say `"shared"` if the
# replica uses the same memory as the original, and `"copied"` if it has its own.

# %% answer="how-dataparallel-works/replicas"
replica_has = {
    "weight on replica 0": ...,
    "weight on replica 1": ...,
    "buffer on replica 0": ...,
    "buffer on replica 1": ...,
    "plain_tensor on replica 1": ...,
    "plain_list on replica 1": ...,
}


# %% reference="how-dataparallel-works/replicas"
replica_has = {
    "weight on replica 0": "shared",  # already on the right GPU
    "weight on replica 1": "copied",
    "buffer on replica 0": "shared",
    "buffer on replica 1": "copied",
    "plain_tensor on replica 1": "shared",  # torch does not know that it exists
    "plain_list on replica 1": "shared",
}


# %% wrong="how-dataparallel-works/replicas" about="all copied" mistake="mispredicts weight on replica 0" edits="reference"
{'"shared"': '"copied"'}


# %% right="how-dataparallel-works/replicas" about="capitals" edits="reference"
{'"shared"': '"Shared"'}


# %%
original = Belongings().cuda()
for i, replica in enumerate(replicate(original, [0, 1])):
    for name in ["weight", "buffer", "plain_tensor"]:
        mine, theirs = getattr(original, name), getattr(replica, name)
        same = mine.data_ptr() == theirs.data_ptr()
        print(f"replica {i}  {name:13} on {theirs.device!s:7} {'shared' if same else 'copied'}")

# %% [markdown]
# GPU 0 needs no copies, so replica 0 shares your memory. Its buffers are even the very same tensor
# objects as yours. And look at where `plain_tensor` is. That is lesson 01.
#
# ## All four steps
#
# The steps are public functions, imported above:
#
# | Call | Returns |
# |:--|:--|
# | `scatter(x, device_ids)` | The shards |
# | `replicate(module, device_ids)` | One replica for each id |
# | `parallel_apply(replicas, shards, devices=device_ids)` | The outputs, one for each replica |
# | `gather(outputs, device_id)` | One tensor, on that GPU |

# %% [markdown] task="how-dataparallel-works/by-hand"
# Use those four to return what `nn.DataParallel(module, device_ids)(x)` would: the same values and
# gradients, from the same shards, on the same GPU. `module` and `x` are already on `device_ids[0]`.
# It must work for any list of GPUs, in any order, and any number of rows.


# %% answer="how-dataparallel-works/by-hand"
def my_data_parallel(module, x, device_ids):
    raise NotImplementedError


# %% reference="how-dataparallel-works/by-hand"
def my_data_parallel(module: nn.Module, x: Tensor, device_ids: list[int]) -> Tensor:
    """One DataParallel call with a single input."""
    shards = scatter(x, device_ids)
    busy = device_ids[: len(shards)]
    replicas = replicate(module, busy)
    outputs = parallel_apply(replicas, shards, devices=busy)
    return gather(outputs, device_ids[0])


# %% wrong="how-dataparallel-works/by-hand" about="a replica on every GPU" mistake="more replicas than shards" edits="reference"
{"[: len(shards)]": ""}


# %% wrong="how-dataparallel-works/by-hand" about="GPU 0" mistake="gathers on GPU 0" edits="reference"
{"device_ids[0]": "0"}


# %% wrong="how-dataparallel-works/by-hand" about="detached" edits="reference"
{"(module, busy)": "(module, busy, detach=True)"}


# %% wrong="how-dataparallel-works/by-hand" about="a loop" mistake="a loop" edits="reference"
{"parallel_apply(replicas, shards, devices=busy)": "[r(s) for r, s in zip(replicas, shards)]"}


# %% wrong="how-dataparallel-works/by-hand" about="one GPU"
my_data_parallel = lambda module, x, ids: module(x)


# %% wrong="how-dataparallel-works/by-hand" about="the class" mistake="calls the wrapper"
my_data_parallel = lambda m, x, ids: nn.DataParallel(m, ids)(x)


# %% wrong="how-dataparallel-works/by-hand" about="the function" mistake="calls the wrapper"
my_data_parallel = nn.parallel.data_parallel


# %% right="how-dataparallel-works/by-hand" about="tuples of arguments"
def my_data_parallel(module, x, device_ids):
    inputs = scatter((x,), device_ids)
    replicas = replicate(module, device_ids)[: len(inputs)]
    return gather(parallel_apply(replicas, inputs), x.device)


# %% [markdown]
# ## Why your tests did not catch it
#
# **Predict:** with `device_ids=[0]`, is `self` inside `forward` your module or a replica?

# %%
for device_ids in ([0], [0, 1]):
    model, selves = nn.Linear(3, 2).cuda(), []
    model.register_forward_pre_hook(lambda module, args, selves=selves: selves.append(module))
    nn.DataParallel(model, device_ids)(torch.randn(6, 3).cuda())
    print(device_ids, ["your module" if each is model else "a replica" for each in selves])

# %% [markdown]
# With one GPU, DataParallel moves your module and its inputs to that GPU, but makes no replica and
# gathers nothing. With none, it just calls your module. That is why so many bug reports begin "it
# works on my machine". So the course has a second tool, `diagnose`, which runs a module on one GPU
# and on several and compares. **Predict:** what will it say about `Reporter`, which writes its
# notes to a list?

# %%
dp_lessons.diagnose(Reporter(), (torch.randn(6, 3),))

# %% [markdown]
# Even our first example leans on something that the replicas share. Lesson 07 comes back to it.
#
# ## Remember
#
# Every call **scatters** the tensor arguments, **replicates** the module, **applies** the replicas
# in threads and **gathers** what they return. When something breaks, ask which of the four it broke
# in.
#
# ## Sources
#
# - `DataParallel.forward` in `torch/nn/parallel/data_parallel.py`. It is about 30 lines long.
# - Further reading: `replicate.py` and `_functions.py` in the same folder.
#
# Next: [01 · Unmoved attributes](01_unmoved_attributes.ipynb)
