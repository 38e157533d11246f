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


# %% reference="unmoved-attributes/what-moves"
lands_on = {
    "a": "cuda",  # a Parameter, frozen or not
    "b": "cpu",  # requires_grad does not register anything
    "c": "cuda",  # a buffer, saved or not
    "d[0]": "cpu",  # hidden in a plain list
    "e[0]": "cuda",
}


# %% wrong="unmoved-attributes/what-moves" about="gradients register" mistake="mispredicts b" edits="reference"
{'"b": "cpu"': '"b": "cuda"'}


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


# %% reference="unmoved-attributes/register"
class Block(nn.Module):
    """A residual block whose fixed shortcut moves, converts and replicates with it."""

    scaling: Tensor

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.linear = nn.Linear(n_in, n_out)
        self.register_buffer("scaling", torch.eye(n_in, n_out))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.scaling + 0.1 * self.linear(x).tanh()


# %% wrong="unmoved-attributes/register" about="cuda in __init__" mistake="pinned to one GPU" edits="reference"
{
    'self.register_buffer("scaling", torch.eye(n_in, n_out))': (
        "self.scaling = torch.eye(n_in, n_out).cuda()"
    )
}


# %% wrong="unmoved-attributes/register" about="Parameter" mistake="constant is a Parameter" edits="reference"
{
    'self.register_buffer("scaling", torch.eye(n_in, n_out))': (
        "self.scaling = nn.Parameter(torch.eye(n_in, n_out))"
    )
}


# %% wrong="unmoved-attributes/register" about="frozen Parameter" mistake="constant is a Parameter" edits="reference"
{
    'self.register_buffer("scaling", torch.eye(n_in, n_out))': (
        "self.scaling = nn.Parameter(torch.eye(n_in, n_out), requires_grad=False)"
    )
}


# %% wrong="unmoved-attributes/register" about="zeros" mistake="all zeros" edits="reference"
{"torch.eye": "torch.zeros"}


# %% wrong="unmoved-attributes/register" about="moved in forward" mistake="does not follow the module" edits="starter"
{"@ self.scaling": "@ self.scaling.to(x.device)"}


# %% wrong="unmoved-attributes/register" about="assigned first" mistake="assigns before registering" edits="reference"
{
    'self.register_buffer("scaling", torch.eye(n_in, n_out))': (
        'self.scaling = torch.eye(n_in, n_out); self.register_buffer("scaling", '
        "torch.eye(n_in, n_out))"
    )
}


# %% right="unmoved-attributes/register" about="nn.Buffer" edits="reference"
{
    'self.register_buffer("scaling", torch.eye(n_in, n_out))': (
        "self.scaling = nn.Buffer(torch.eye(n_in, n_out))"
    )
}


# %% right="unmoved-attributes/register" about="not persistent" edits="reference"
{"torch.eye(n_in, n_out)": "torch.eye(n_in, n_out), persistent=False"}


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


# %% reference="unmoved-attributes/old-checkpoints"
class Encoder(nn.Module):
    """The table is a buffer, but stays out of checkpoints."""

    wave: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.register_buffer("wave", torch.arange(width).sin(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x + self.wave)


# %% wrong="unmoved-attributes/old-checkpoints" about="loads leniently" mistake="saves the table" edits="reference"
{
    ", persistent=False": "",
    "    def forward": (
        "    def load_state_dict(self, state):\n"
        "        return super().load_state_dict(state, strict=False)\n"
        "\n"
        "    def forward"
    ),
}


# %% wrong="unmoved-attributes/old-checkpoints" about="plain again" mistake="left on the CPU" edits="reference"
{
    'self.register_buffer("wave", torch.arange(width).sin(), persistent=False)': (
        "self.wave = torch.arange(width).sin()"
    )
}


# %% right="unmoved-attributes/old-checkpoints" about="made in forward" edits="reference"
{
    'self.register_buffer("wave", torch.arange(width).sin(), persistent=False)': "",
    "self.wave": "torch.arange(x.size(1)).to(x).sin()",
}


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


# %% reference="unmoved-attributes/made-in-forward"
class MeanSoFar(nn.Module):
    """What forward makes takes its device and dtype from the input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        steps = x.size(1)
        mask = x.new_ones(steps, steps).tril()
        counts = torch.arange(1, steps + 1, device=x.device).unsqueeze(1)
        return self.linear(mask @ x / counts)


# %% wrong="unmoved-attributes/made-in-forward" about="cuda:0" mistake="pinned to one GPU" edits="reference"
{"x.device": '"cuda:0"'}


# %% wrong="unmoved-attributes/made-in-forward" about="bare cuda" mistake="needs a GPU" edits="reference"
{", device=x.device)": ").cuda()"}


# %% wrong="unmoved-attributes/made-in-forward" about="float32" mistake="ignores the dtype" edits="reference"
{"x.new_ones(steps, steps)": "torch.ones(steps, steps, device=x.device)"}


# %% wrong="unmoved-attributes/made-in-forward" about="only the mask" mistake="left on the CPU" edits="reference"
{", device=x.device": ""}


# %% right="unmoved-attributes/made-in-forward" about="to(x)" edits="reference"
{"x.new_ones(steps, steps)": "torch.ones(steps, steps).to(x)", ", device=x.device)": ").type_as(x)"}


# %% right="unmoved-attributes/made-in-forward" about="cumsum" edits="reference"
{"mask @ x": "x.cumsum(1)"}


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


# %% reference="unmoved-attributes/find-strays" listing=true
from dp_lessons.fixes.unmoved_attributes import find_strays


# %% wrong="unmoved-attributes/find-strays" about="top level only" mistake="misses strays" edits="reference"
{"model.named_modules()": '[("", model)]'}


# %% wrong="unmoved-attributes/find-strays" about="no Parameters" mistake="misses strays" edits="reference"
{"isinstance(item, Tensor)": "type(item) is Tensor"}


# %% wrong="unmoved-attributes/find-strays" about="once a tensor" edits="reference"
{
    "if any(isinstance(item, Tensor) and id(item) not in registered for item in items):": (
        "for _ in [i for i in items if torch.is_tensor(i) and id(i) not in registered]:"
    )
}


# %% right="unmoved-attributes/find-strays" about="an iterator" edits="reference"
{"return strays": "yield from strays"}


# %% wrong="unmoved-attributes/find-strays" about="no containers" mistake="misses strays" edits="reference"
{"isinstance(value, list | tuple)": "False"}


# %% wrong="unmoved-attributes/find-strays" about="by device" mistake="misses strays" edits="reference"
{"not in registered": "not in registered and item.is_cpu"}


# %% wrong="unmoved-attributes/find-strays" about="registered too" mistake="reports registered tensors" edits="reference"
{" and id(item) not in registered": ""}


# %% right="unmoved-attributes/find-strays" about="skips what every module has"
def holds_tensor(value):
    if isinstance(value, (list, tuple)):
        return any(map(holds_tensor, value))
    if isinstance(value, dict):
        return holds_tensor(list(value.values()))
    return torch.is_tensor(value)


def find_strays(model):
    own = set(vars(nn.Module()))
    found = [k for k, v in vars(model).items() if k not in own and holds_tensor(v)]
    for name, child in model.named_children():
        found += [name + "." + stray for stray in find_strays(child)]
    return found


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
