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
