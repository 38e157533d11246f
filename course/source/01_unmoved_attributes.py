# %% [markdown]
# # 01 · Unmoved attributes
#
# A forum post: a small residual network, which works on the CPU. Its author wraps it, calls
# `.cuda()`, and meets the best-known error message in PyTorch.
#
# **You will be able to** say which of a module's tensors move with it, make the others move, and
# find them in a model that you did not write.

# %% role="setup"
import dp_lessons

# %% role="setup"
import torch
from torch import Tensor, nn

dp_lessons.use_gpus(2)

# %% [markdown]
# ## The symptom

# %% role="setup" listing=true
from dp_lessons.lessons.unmoved_attributes import ForumBlock

# %% [markdown]
# **Predict:** which line will fail, and in which replica?
#
# (`expect_error` shows the real exception and lets the notebook carry on.)

# %%
wrapped = nn.DataParallel(ForumBlock(3, 4), device_ids=[0, 1]).cuda()
x = torch.randn(8, 3).cuda()

with dp_lessons.expect_error(RuntimeError):
    wrapped(x)

# %% [markdown]
# Read it from both ends. The first line says *which replica* failed (the lowest, if several did).
# The last says *which devices* met. `cpu` means that something never moved at all, so this one
# would fail on a single GPU too.
#
# ## Look inside
#
# `.cuda()` does not search your module for tensors. It moves only what the module has *registered*.

# %% role="setup" listing=true
from dp_lessons.lessons.unmoved_attributes import Luggage

# %% [markdown] task="unmoved-attributes/what-moves"
# After `Luggage().cuda()`, is each tensor on `"cpu"` or `"cuda"`?

# %% answer="unmoved-attributes/what-moves"
lands_on = {
    "a": ...,
    "b": ...,
    "c": ...,
    "d[0]": ...,
    "e[0]": ...,
}

# %% [markdown]
# A module registers its **parameters**, its **buffers** (tensors that belong to the module but are
# not trained) and its **submodules**. Replication copies the same three.
#
# So why not call `.cuda()` on the stray tensor yourself? **Predict** what happens.

# %%
block = ForumBlock(3, 4).cuda()
block.scaling = block.scaling.cuda()
wrapped = nn.DataParallel(block, device_ids=[0, 1])

with dp_lessons.expect_error(RuntimeError):
    wrapped(x)
dp_lessons.trace(wrapped, x)

# %% [markdown]
# The error has moved to replica 1, and now names two GPUs. That is the mark of a tensor which was
# moved once by hand and never replicated.
#
# ## The fix

# %% [markdown] task="unmoved-attributes/register"
# Repair the block. `block.scaling` must keep its values, follow the module through `.cuda()` and
# `.double()`, and neither be a parameter nor require gradients, so that nothing can ever train it.

# %% answer="unmoved-attributes/register" listing=true
from dp_lessons.lessons.unmoved_attributes import ForumBlock as Block

# %% [markdown]
# ## The fix has a price
#
# Another model has the same bug, and a year's worth of checkpoints.

# %% role="setup" listing=true
from dp_lessons.lessons.unmoved_attributes import OldEncoder

# %% [markdown]
# A colleague registers `wave`. **Predict:** does last year's checkpoint still load?

# %%
checkpoint = OldEncoder(3).state_dict()

mended = OldEncoder(3)
del mended.wave
mended.register_buffer("wave", torch.arange(3).sin())

with dp_lessons.expect_error(RuntimeError):
    mended.load_state_dict(checkpoint)

# %% [markdown] task="unmoved-attributes/old-checkpoints"
# Make `Encoder` work under DataParallel *and* exchange checkpoints with `OldEncoder` in both
# directions: the two must have the same `state_dict()` keys.


# %% answer="unmoved-attributes/old-checkpoints"
class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.register_buffer("wave", torch.arange(width).sin())

    def forward(self, x):
        return self.linear(x + self.wave)


# %% [markdown]
# ## Tensors that do not exist yet
#
# You cannot register a mask whose size depends on the input. It is born in `forward`, and like
# every new tensor it is born on the CPU.

# %% [markdown] task="unmoved-attributes/made-in-forward"
# At each time step, this layer takes the mean of all the steps so far. Make it work on any number
# of GPUs, on the CPU, and after `.double()`, for sequences of any length.


# %% answer="unmoved-attributes/made-in-forward"
class MeanSoFar(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):  # x: (rows, steps, width)
        steps = x.size(1)
        mask = torch.ones(steps, steps).tril()
        counts = torch.arange(1, steps + 1).unsqueeze(1)
        return self.linear(mask @ x / counts)


# %% [markdown]
# ## In a model you did not write
#
# An exception shows you one stray at a time. In a big model you want the list.

# %% [markdown] task="unmoved-attributes/find-strays"
# Return a list with the name of every attribute, in the model or any submodule, that holds an
# unregistered tensor: directly, or as an item of a list, a tuple or a dict. Give each attribute
# once, by its dotted path, in any order.
#
# | Model | Result |
# |:--|:--|
# | `nn.Sequential(ForumBlock(3, 4))` | `["0.scaling"]` |
# | `Luggage()` | `["b", "d"]` |
#
# A stray is a stray whichever device it is on, and whatever its name. Do not move or change the
# model.


# %% answer="unmoved-attributes/find-strays"
def find_strays(model):
    raise NotImplementedError


# %% [markdown]
# You have just written a small part of the course's debugger. `diagnose` takes any module and some
# example arguments, runs it on one GPU and on several, and explains what differs. It is yours to
# keep.

# %%
dp_lessons.diagnose(nn.Sequential(ForumBlock(3, 4), ForumBlock(4, 5)), (torch.randn(8, 3),))

# %% [markdown]
# ## Remember
#
# Only parameters, buffers and submodules are moved and replicated. Make a constant a **buffer**
# (with `persistent=False` if checkpoints should not change), and let a tensor made in `forward`
# take its device and dtype **from the input**.
#
# ## Sources
#
# - The PyTorch forum's thread "Using dataparallel and cuda with non trainable vars?".
# - `help(nn.Module.register_buffer)`.
# - Further reading: `_apply` in `torch/nn/modules/module.py`, which is behind `.cuda()`.
#
# Next: [02 · Lost buffers](02_lost_buffers.ipynb)
