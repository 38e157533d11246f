# %% [markdown]
# # 03 · KeyError on replicate
#
# Someone wanted their optimizer to see only the trainable parameters, and overrode `parameters()`
# to say so. It worked for months. Then came a second GPU, two different exceptions, and a thread
# eleven posts long.
#
# **You will be able to** tell a multi-GPU bug from an ordinary one, and freeze and thaw layers
# without hiding them from torch.

# %% role="setup"
import dp_lessons

# %% role="setup"
from collections.abc import Iterable, Iterator

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

dp_lessons.use_gpus(2)

# %% [markdown]
# ## A false clue
#
# The first post had a cut-down model like this one. **Predict:** what does it raise, and is
# DataParallel to blame?


# %%
class CutDown(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def parameters(self):
        return (p for p in super().parameters() if p.requires_grad)


x = torch.randn(8, 3).cuda()
with dp_lessons.expect_error(NotImplementedError):
    nn.DataParallel(CutDown().cuda(), device_ids=[0, 1])(x)

# %% [markdown]
# In cutting it down, the author had cut `forward`. It took six posts to notice. The first question
# for any multi-GPU bug is **does it fail on one device too?**, and it is the first that `diagnose`
# asks.

# %%
dp_lessons.diagnose(CutDown(), (x,))

# %% [markdown]
# ## The real symptom

# %% role="setup" listing=true
from dp_lessons.lessons.keyerror_on_replicate import ForumNet

# %% [markdown]
# **Predict:** this one runs on one GPU. On two, in which of the four steps will it stop?

# %%
torch.manual_seed(0)
net = ForumNet(3).cuda()
wrapped = nn.DataParallel(net, device_ids=[0, 1])
print("one GPU:", net(x).shape)

with dp_lessons.expect_error(KeyError):
    wrapped(x)

# %% [markdown]
# A `KeyError` whose key is a matrix. There is no "in replica 0" this time: no replica was ever
# finished.
#
# ## Look inside

# %%
dp_lessons.trace(wrapped, x)

# %% [markdown]
# `replicate` goes over your model twice. First it calls `parameters()` on the module you wrapped,
# and copies what that yields to every GPU. Then it goes through what each submodule has registered,
# and looks up the copy of each parameter. The frozen ones are registered, and were never copied.

# %% [markdown] task="keyerror-on-replicate/when"
# `ForumNet` is wrapped and called in four more settings. For each, say `"runs"` or `"KeyError"`.
# The last is `nn.DataParallel(nn.Sequential(ForumNet(3)))`.

# %% answer="keyerror-on-replicate/when"
outcome = {
    "nothing frozen, 2 GPUs": ...,
    "frozen, 1 GPU": ...,
    "frozen, 2 GPUs, a batch of 1 row": ...,
    "frozen, 2 GPUs, inside nn.Sequential": ...,
}


# %% reference="keyerror-on-replicate/when"
outcome = {
    "nothing frozen, 2 GPUs": "runs",  # nothing is hidden
    "frozen, 1 GPU": "runs",  # nothing is replicated
    "frozen, 2 GPUs, a batch of 1 row": "KeyError",  # one replica is still a replica
    "frozen, 2 GPUs, inside nn.Sequential": "runs",  # only the root's method is called
}


# %% wrong="keyerror-on-replicate/when" about="one row is safe" mistake="mispredicts frozen, 2 GPUs, a batch of 1 row" edits="reference"
{'"KeyError"': '"runs"'}


# %% [markdown]
# A parent never calls its children's `parameters()`, and the wrapper is a parent too. So once the
# model is wrapped, the override no longer even does what it was written for:

# %%
print("net.parameters():    ", len(list(net.parameters())))
print("wrapped.parameters():", len(list(wrapped.parameters())))

# %%
dp_lessons.diagnose(net, (x,))

# %% [markdown]
# ## The fix
#
# The thread ends with the default changed to `only_trainable=False`. That ends the `KeyError`.
# **Predict:** is `parameters()` now what every other module's is?

# %%
with dp_lessons.expect_error(TypeError):
    net.parameters(recurse=False)  # as weight initialisers and sharding libraries call it

# %% [markdown] task="keyerror-on-replicate/contract"
# Repair the network. Keep the constructor as it is, with the backbone frozen by default.
#
# - `parameters()` and `named_parameters()` behave as they do for any module, `recurse` included.
# - A new method, `trainable_parameters()`, gives those that require gradients at the time of the
#   call.

# %% answer="keyerror-on-replicate/contract" listing=true
from dp_lessons.lessons.keyerror_on_replicate import ForumNet as Net


# %% reference="keyerror-on-replicate/contract"
class Net(nn.Module):
    """The filter has a name of its own, and `parameters()` is torch's."""

    def __init__(self, width: int, frozen: bool = True) -> None:
        super().__init__()
        self.backbone = nn.Linear(width, width).requires_grad_(not frozen)
        self.head = nn.Linear(width, 1)
        self.gain = nn.Parameter(torch.ones(1))

    def trainable_parameters(self) -> Iterator[nn.Parameter]:
        return (p for p in self.parameters() if p.requires_grad)

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * self.head(self.backbone(x).tanh())


# %% wrong="keyerror-on-replicate/contract" about="the thread's fix" mistake="breaks parameters(recurse=False)" edits="starter"
{"only_trainable: bool = True": "only_trainable: bool = False"}


# %% wrong="keyerror-on-replicate/contract" about="filter in named_parameters" mistake="still hides parameters" edits="reference"
{
    "    def trainable_parameters": (
        "    def named_parameters(self, *a, **k): return (i for i in "
        "super().named_parameters(*a, **k) if i[1].requires_grad)\n"
        "\n"
        "    def trainable_parameters"
    )
}


# %% wrong="keyerror-on-replicate/contract" about="unfrozen" mistake="unfreezes" edits="starter"
{".requires_grad_(not frozen)": ""}


# %% wrong="keyerror-on-replicate/contract" about="a fixed list" edits="reference"
{"(p for p in self.parameters() if p.requires_grad)": "[self.gain, *self.head.parameters()]"}


# %% right="keyerror-on-replicate/contract" about="an opt-in keyword" edits="reference"
{
    "    def trainable_parameters": (
        "    def parameters(self, recurse=True, only_trainable=False): return (p "
        "for p in super().parameters(recurse) if p.requires_grad >= only_trainable)\n"
        "\n"
        "    def trainable_parameters"
    )
}


# %% [markdown]
# ## Was the filter ever a good idea?
#
# A common recipe trains only the head at first, then thaws the backbone and trains everything.

# %% role="setup" listing=true
from dp_lessons.lessons.keyerror_on_replicate import TwoPart

# %% [markdown] task="keyerror-on-replicate/freeze"
# `wrapped` is a `TwoPart` in a DataParallel. The backbone should stay exactly as it is for the
# first `frozen_steps` steps, and train from then on. This loop raises nothing and gets that wrong.
#
# Repair it. Keep the optimizer's settings, and do not lose the head's momentum at the thaw.


# %% answer="keyerror-on-replicate/freeze"
def fine_tune(wrapped, batches, frozen_steps):
    backbone = wrapped.module.backbone
    backbone.requires_grad_(False)
    trainable = [p for p in wrapped.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trainable, lr=0.05, momentum=0.9, weight_decay=0.1)
    for step, (x, y) in enumerate(batches):
        if step == frozen_steps:
            backbone.requires_grad_(True)
        optimizer.zero_grad()
        F.mse_loss(wrapped(x), y).backward()
        optimizer.step()


# %% reference="keyerror-on-replicate/freeze"
def fine_tune(
    wrapped: nn.DataParallel, batches: Iterable[tuple[Tensor, Tensor]], frozen_steps: int
) -> None:
    """Train the head alone for `frozen_steps` steps, and everything after that."""
    backbone = wrapped.module.backbone
    # Hand over everything: a parameter without a gradient is skipped, weight decay included.
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    for step, (x, y) in enumerate(batches):
        backbone.requires_grad_(step >= frozen_steps)
        optimizer.zero_grad()
        F.mse_loss(wrapped(x), y).backward()
        optimizer.step()


# %% wrong="keyerror-on-replicate/freeze" about="a second optimizer" mistake="new optimizer" edits="starter"
{
    "            backbone.requires_grad_(True)\n": (
        "            backbone.requires_grad_(True)\n"
        "            optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.05, "
        "momentum=0.9, weight_decay=0.1)\n"
    )
}


# %% wrong="keyerror-on-replicate/freeze" about="an attribute" mistake="backbone is never frozen" edits="reference"
{"requires_grad_(step >=": "requires_grad = (step >="}


# %% wrong="keyerror-on-replicate/freeze" about="head only" mistake="backbone never trains" edits="reference"
{"wrapped.parameters()": "wrapped.module.head.parameters()"}


# %% wrong="keyerror-on-replicate/freeze" about="a step late" mistake="thaws late" edits="reference"
{"step >= ": "step > "}


# %% wrong="keyerror-on-replicate/freeze" about="unwrapped" mistake="avoids DataParallel" edits="reference"
{"wrapped(x)": "wrapped.module(x)"}


# %% right="keyerror-on-replicate/freeze" about="add_param_group" edits="starter"
{
    "            backbone.requires_grad_(True)\n": (
        "            backbone.requires_grad_(True)\n"
        '            optimizer.add_param_group({"params": backbone.parameters()})\n'
    )
}


# %% [markdown]
# This plots *your* `fine_tune`: how far each layer has moved from where it began. Once it is right,
# the backbone's line starts to rise at the thaw.

# %% alt="How far the head and the backbone have moved at each step, with the thaw marked at step 10."
torch.manual_seed(0)
model = TwoPart(3).cuda()
start = {name: layer.weight.detach().clone() for name, layer in model.named_children()}
moved = {name: [] for name in start}


def note_movement(module, args):
    for name, layer in model.named_children():
        moved[name].append((layer.weight - start[name]).norm().item())


wrapped = nn.DataParallel(model, device_ids=[0, 1])
wrapped.register_forward_pre_hook(note_movement)
inputs = torch.randn(30, 32, 3).cuda()
fine_tune(wrapped, [(x, x[:, :1] - x[:, 1:2]) for x in inputs], frozen_steps=10)

plt.figure(figsize=(6, 2.6))
plt.plot(moved["head"], label="head")
plt.plot(moved["backbone"], "--", label="backbone")
plt.axvline(10, color="grey", linestyle=":", label="thaw")
plt.xlabel("training step")
plt.ylabel("distance from start")
plt.legend()
plt.show()

# %% [markdown]
# ## Remember
#
# `parameters()` is a promise to the rest of torch: *here is all of it*. Do not override it. Freeze
# with `requires_grad_(False)`, give the optimizer everything that may ever train, and give your own
# filters their own names. Under DDP, a late thaw needs more care: see
# [lesson 13](13_silent_drift.ipynb).
#
# ## Sources
#
# - The PyTorch forum's thread "Overriding Module.parameters() with DataParallel".
# - Further reading: `replicate` in `torch/nn/parallel/replicate.py`.
#
# Next: [04 · Split arguments](04_split_args.ipynb)
