# %% [markdown]
# # 04 · Split arguments
#
# A meta-learning researcher needed a model that computes with weights passed in as an argument. On
# one GPU the output had four columns. On two GPUs it had two. Nothing raised.
#
# **You will be able to** predict what scatter does to any argument, and get a tensor to every
# replica whole, with its gradient.

# %% role="setup"
import dp_lessons

# %% role="setup"
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

dp_lessons.use_gpus(2)

# %% [markdown]
# ## The symptom

# %% role="setup" listing=true
from dp_lessons.lessons.split_args import ForumModel

# %% [markdown]
# **Predict:** where will the other two columns go?

# %%
torch.manual_seed(0)
x, weight, bias = torch.randn(10, 3).cuda(), torch.randn(4, 3).cuda(), torch.randn(4).cuda()
model = ForumModel().cuda()
wrapped = nn.DataParallel(model, device_ids=[0, 1])

print("one GPU: ", tuple(model(x, [weight, bias]).shape))
print("two GPUs:", tuple(wrapped(x, [weight, bias]).shape))

# %% [markdown]
# ## Look inside

# %%
dp_lessons.trace(wrapped, x, [weight, bias])

# %% [markdown]
# Scatter cannot know which argument is the batch. It opens every list, tuple and dict and cuts
# **every tensor** it finds along dimension 0. Then it zips the pieces together, one set for each
# replica. Any other object goes to all replicas as it is. A tensor with no dimensions, such as a
# temperature, cannot be cut at all. Pass that as a Python number.

# %%
with dp_lessons.expect_error(RuntimeError):
    wrapped(x, [weight, torch.tensor(0.5).cuda()])

# %% [markdown] task="split-args/shapes"
# Give the shape of the wrapped model's output, as a tuple. The bias has one entry for each row of
# the weight.

# %% answer="split-args/shapes"
shapes = {
    "x (12, 3), weight (4, 3), 4 GPUs": ...,
    "x (12, 3), weight (6, 3), 3 GPUs": ...,
    "x (12, 3), weight (4, 3), 3 GPUs": ...,
    "x (12, 3), weight (1, 3), 2 GPUs": ...,
}


# %% reference="split-args/shapes"
shapes = {
    "x (12, 3), weight (4, 3), 4 GPUs": (12, 1),
    "x (12, 3), weight (6, 3), 3 GPUs": (12, 2),
    "x (12, 3), weight (4, 3), 3 GPUs": (8, 2),  # the weight gives two pieces, so two replicas
    "x (12, 3), weight (1, 3), 2 GPUs": (6, 1),
}


# %% wrong="split-args/shapes" about="rows are safe" mistake="mispredicts x (12, 3), weight (4, 3), 3 GPUs" edits="reference"
{"(8, 2)": "(12, 2)"}


# %% right="split-args/shapes" about="torch.Size" edits="reference"
{"(8, 2)": "torch.Size([8, 2])"}


# %% [markdown]
# Here is the true 12 × 4 output, with the entries that some replica really computed filled in.

# %% alt="The true 12 by 4 output on 1 to 4 GPUs. With more GPUs, only blocks along the diagonal are computed."
figure, axes = plt.subplots(1, 4, figsize=(8, 3), sharey=True)
for gpus, ax in enumerate(axes, 1):
    with dp_lessons.simulated_gpus(gpus):
        # Chosen so that each output value is its own position in the true output.
        rows = torch.arange(12.0).view(12, 1).cuda()
        params = [torch.full((4, 1), 4.0).cuda(), torch.arange(4.0).cuda()]
        out = nn.DataParallel(ForumModel().cuda())(rows, params).cpu()
    computed = torch.zeros(48).index_fill(0, out.flatten().long(), 1).view(12, 4)
    ax.pcolormesh(computed, cmap="Blues", vmin=-0.15, vmax=1.4, edgecolors="white")
    ax.set(title=f"{gpus} GPU{'s' * (gpus > 1)}: {tuple(out.shape)}", xlabel="column", xticks=[])
axes[0].set(ylabel="row", ylim=(12, 0))
plt.show()

# %% [markdown]
# On three GPUs a third of the **batch** is gone as well, and still nothing raises.
#
# ## The fix

# %% [markdown] task="split-args/whole"
# Make `parallel_linear` equal `F.linear(x, weight, bias)`, with gradients for all three, while the
# replicas of a DataParallel over all GPUs each compute their share of the rows. It must hold for
# any shapes and any number of GPUs. You may change both the module and the function.


# %% answer="split-args/whole"
class HandedLinear(nn.Module):
    def forward(self, x, params):
        weight, bias = params
        return F.linear(x, weight, bias)


def parallel_linear(x, weight, bias):  # all three are on GPU 0
    wrapped = nn.DataParallel(HandedLinear().cuda())
    return wrapped(x, [weight, bias])


# %% reference="split-args/whole"
class HandedLinear(nn.Module):
    def forward(self, x: Tensor, params: list[Tensor]) -> Tensor:
        weight, bias = params
        return F.linear(x, weight[0], bias[0])


def parallel_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear` across all GPUs. Scatter cuts a stack of copies into one copy each."""
    wrapped = nn.DataParallel(HandedLinear())
    n = len(wrapped.device_ids)
    return wrapped(x, [weight.expand(n, -1, -1), bias.expand(n, -1)])


# %% wrong="split-args/whole" about="expand(2)" mistake="drops rows" edits="reference"
{"len(wrapped.device_ids)": "2"}


# %% wrong="split-args/whole" about="repeat(2)" mistake="weights are still cut" edits="reference"
{
    "[weight.expand(n, -1, -1), bias.expand(n, -1)]": "[weight.repeat(2, 1), bias.repeat(2)]",
    "weight[0], bias[0]": "weight, bias",
}


# %% wrong="split-args/whole" about="hidden, not moved" mistake="not moved to the replica" edits="reference"
{
    "[weight.expand(n, -1, -1), bias.expand(n, -1)]": "lambda: (weight, bias)",
    "= params": "= params()",
    "weight[0], bias[0]": "weight, bias",
}


# %% wrong="split-args/whole" about="hidden and detached" mistake="cuts the graph" edits="reference"
{
    "[weight.expand(n, -1, -1), bias.expand(n, -1)]": "lambda: (weight, bias)",
    "= params": "= params()",
    "weight[0], bias[0]": "weight.detach().to(x.device), bias.detach().to(x.device)",
}


# %% wrong="split-args/whole" about="its own layer" mistake="uses its own layer" edits="starter"
{"F.linear(x, weight, bias)": "nn.Linear(3, 4).to(x.device)(x)"}


# %% wrong="split-args/whole" about="one GPU" mistake="avoids DataParallel" edits="reference"
{"HandedLinear())": "HandedLinear(), [0])"}


# %% wrong="split-args/whole" about="an idle DataParallel" mistake="avoids DataParallel"
parallel_linear = lambda x, w, b: F.linear(nn.DataParallel(nn.Identity())(x), w, b)


# %% wrong="split-args/whole" about="squeezed" edits="reference"
{"[0]": ".squeeze()"}


# %% wrong="split-args/whole" about="as a keyword" mistake="keyword on a short batch" edits="reference"
{"(x, [weight": "(x, params=[weight"}


# %% right="split-args/whole" about="hidden and moved" edits="reference"
{
    "[weight.expand(n, -1, -1), bias.expand(n, -1)]": "lambda: (weight, bias)",
    "= params": "= params()",
    "weight[0], bias[0]": "weight.to(x.device), bias.to(x.device)",
}


# %% right="split-args/whole" about="repeat(n)" edits="reference"
{
    "[weight.expand(n, -1, -1), bias.expand(n, -1)]": "[weight.repeat(n, 1), bias.repeat(n)]",
    "[0]": "",
}


# %% right="split-args/whole" about="buffers" edits="reference"
{
    "[weight.expand(n, -1, -1), bias.expand(n, -1)]": "None",
    "= params": "= self.w[None], self.b[None]",
    "    n = len(wrapped.device_ids)": (
        '    wrapped.module.register_buffer("w", weight)\n'
        '    wrapped.module.register_buffer("b", bias)'
    ),
}


# %% [markdown]
# ## It fails on the last batch
#
# This model gets its table whole by taking one slice of a stack of copies.

# %% role="setup" listing=true
from dp_lessons.lessons.split_args import Scorer

# %% [markdown]
# **Predict:** on 4 GPUs, batches of 8 rows are fine. What about a last batch of 5?

# %%
with dp_lessons.simulated_gpus(4):
    tables = torch.randn(6, 3).cuda().expand(4, -1, -1)
    scorer, last_batch = nn.DataParallel(Scorer()), torch.randn(5, 3).cuda()
    with dp_lessons.expect_error(TypeError):
        scorer(last_batch, tables=tables)
    picture = dp_lessons.trace(scorer, last_batch, tables=tables)
picture

# %% [markdown]
# Positional arguments and keywords are scattered separately. Five rows make three shards, but the
# keywords make four sets, so a fourth replica is started with no `x` at all.

# %% [markdown] task="split-args/short-batch"
# `wrapped` is a `Scorer` in a DataParallel. Make `predict` return the normalised scores of every
# row for any batch size, down to one row. A batch of two or more rows must still be shared between
# GPUs.


# %% answer="split-args/short-batch"
def predict(wrapped, x, table):
    tables = table.expand(len(wrapped.device_ids), -1, -1)
    return wrapped(x, tables=tables, normalize=True)


# %% reference="split-args/short-batch"
def predict(wrapped: nn.DataParallel, x: Tensor, table: Tensor) -> Tensor:
    """Passed by position, spare copies are dropped along with the GPUs that have no rows."""
    tables = table.expand(len(wrapped.device_ids), -1, -1)
    return wrapped(x, tables, True)


# %% wrong="split-args/short-batch" about="the flag is harmless" mistake="keyword on a short batch" edits="reference"
{"True": "normalize=True"}


# %% wrong="split-args/short-batch" about="no flag" mistake="loses the flag" edits="reference"
{", True": ""}


# %% wrong="split-args/short-batch" about="unwrapped" mistake="avoids DataParallel" edits="reference"
{"wrapped(x": "wrapped.module(x"}


# %% right="split-args/short-batch" about="padding"
def predict(wrapped, x, table):
    n = len(wrapped.device_ids)
    padded = F.pad(x, (0, 0, 0, -len(x) % n))
    return wrapped(padded, tables=table.expand(n, -1, -1), normalize=True)[: len(x)]


# %% right="split-args/short-batch" about="softmax outside" edits="reference"
{", True)": ").softmax(1)"}


# %% [markdown]
# ## A tool to keep
#
# Stacking gets clumsy for a whole dict of weights. The other way past scatter is to hide them in an
# object that it does not open, and let each replica fetch them to its own GPU:
#
# ```python
# wrapped(x, Whole(weights))     # outside
# weights = whole.to(x.device)   # inside forward
# ```

# %% [markdown] task="split-args/gradients"
# Finish `Whole`. Its `to(device)` returns the value with every tensor moved, through any nesting of
# plain lists, tuples and dicts, which keep their type. Anything else, even a module, is returned
# as it is.
# Gradients must reach the original tensors. All replicas share the one wrapper, so `self.value`
# must stay as it was given.


# %% answer="split-args/gradients"
class Whole:
    def __init__(self, value):
        self.value = value

    def to(self, device):
        return self.value.detach().to(device)


# %% reference="split-args/gradients" listing=true
from dp_lessons.fixes.split_args import Whole


# %% wrong="split-args/gradients" about="detached" mistake="cuts the graph" edits="reference"
{"item.to(": "item.detach().to("}


# %% wrong="split-args/gradients" about="copied" mistake="cuts the graph" edits="reference"
{"item.to(device)": "torch.tensor(item, device=device)"}


# %% wrong="split-args/gradients" about="changes itself" mistake="changes itself" edits="reference"
{"return move(self.value)": "self.value = move(self.value); return self.value"}


# %% wrong="split-args/gradients" about="a named tuple" mistake="wrapper is a container" edits="reference"
{
    "class Whole:": "import collections\nclass Whole(collections.namedtuple('Base', 'value')):",
    "self.value = value": "pass",
}


# %% right="split-args/gradients" about="a dataclass"
from dataclasses import dataclass


@dataclass
class Whole:
    value: object

    def to(self, device):
        v = self.value
        if isinstance(v, dict):
            return {k: Whole(v[k]).to(device) for k in v}
        if isinstance(v, (list, tuple)):
            return type(v)([Whole(i).to(device) for i in v])
        return v.to(device) if torch.is_tensor(v) else v


# %% [markdown]
# Masks, class weights, adjacency matrices and lookup tables all get cut in the same way. When an
# output looks odd, ask:

# %%
dp_lessons.diagnose(ForumModel(), (x, [weight, bias]))

# %% [markdown]
# ## Remember
#
# **Every tensor argument is cut**, however deep in lists, tuples and dicts. For one that is not a
# batch, stack a copy for each GPU, or hide it in an object and move it inside `forward`. Pass
# arguments **by position**, and test with a short batch on three or four GPUs.
#
# ## Sources
#
# - The PyTorch forum's thread "DataParallel splits up input parameters".
# - Further reading: `scatter` and `scatter_kwargs` in `torch/nn/parallel/scatter_gather.py`.
#
# Next: [05 · Tensor or Parameter](05_tensor_vs_parameter.ipynb)
