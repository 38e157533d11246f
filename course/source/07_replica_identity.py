# %% [markdown]
# # 07 · Replica identity
#
# One day in 2020, PyTorch 1.5 came out, and widely used language models began to fail on several
# GPUs with a bare `StopIteration`. The line at fault was an idiom that everybody uses.
#
# **You will be able to** tell whether an expression in `forward` reaches the replica or the
# original, and collect results from hooks that run in several threads.

# %% role="setup"
import dp_lessons

# %% role="setup"
import torch
from torch import Tensor, nn

dp_lessons.use_gpus(2)

# %% [markdown]
# ## The symptom
#
# **Predict:** you saw in lesson 05 what a replica's `parameters()` yields. Which of these two
# models is in more trouble?


# %%
class AsksForDevice(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(next(self.parameters()).device))


class Penalised(nn.Linear):
    def forward(self, x):
        return x.new_zeros(1) + sum(p.square().sum() for p in self.parameters())


torch.manual_seed(0)
x = torch.randn(8, 3).cuda()
with dp_lessons.expect_error(StopIteration):
    nn.DataParallel(AsksForDevice(3, 2).cuda(), device_ids=[0, 1])(x)

model = Penalised(3, 2).cuda()
print("weight penalty on one GPU: ", model(x).tolist())
print("weight penalty on two GPUs:", nn.DataParallel(model, device_ids=[0, 1])(x).tolist())

# %% [markdown]
# The second: it trains on, without its regulariser.
#
# ## Look inside
#
# A replica is a **different object** from your module. It starts as a shallow copy of your module's
# attributes, and then its parameters, buffers and submodules are replaced. Nothing else is.

# %% role="setup" listing=true
from dp_lessons.lessons.replica_identity import Routes

# %% [markdown] task="replica-identity/whose"
# `self` is replica 1. Does each expression give the `"replica"`'s layer or the `"original"`'s?

# %% answer="replica-identity/whose"
reaches = {
    "self.find()": ...,
    "self.method()": ...,
    "self.closure()": ...,
    "self.function(self)": ...,
    "self.listed[0]": ...,
}


# %% reference="replica-identity/whose"
reaches = {
    "self.find()": "replica",
    "self.method()": "original",  # bound in __init__
    "self.closure()": "original",  # closed over the original `self`
    "self.function(self)": "replica",  # a plain function, given the replica
    "self.listed[0]": "original",  # the list is shared as it is
}


# %% wrong="replica-identity/whose" about="lambdas are late" mistake="mispredicts self.closure()" edits="reference"
{'closure()": "original"': 'closure()": "replica"'}


# %% [markdown]
# Replica 0 gets away with using the original's layer, which is on the right GPU. Replica 1 does
# not:


# %%
class TakesAShortCut(Routes):
    def forward(self, x):
        return self.method()(x)


wrapped = nn.DataParallel(TakesAShortCut().cuda(), device_ids=[0, 1])
with dp_lessons.expect_error(RuntimeError):
    wrapped(x)
dp_lessons.trace(wrapped, x)

# %% [markdown]
# ## Three small repairs

# %% [markdown] task="replica-identity/parameters"
# This model takes `uint8` pixels and converts them to its own dtype. Make it work under
# DataParallel, both as it is and after `.double()`.


# %% answer="replica-identity/parameters"
class PixelNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, 2)

    def forward(self, pixels):
        return self.linear(pixels.to(next(self.parameters()).dtype) / 255)


# %% reference="replica-identity/parameters"
class PixelNet(nn.Module):
    """Reads the dtype from a named weight, which replicas do have."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 2)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.linear(pixels.to(self.linear.weight.dtype) / 255)


# %% wrong="replica-identity/parameters" about="remembered" mistake="stale dtype" edits="reference"
{
    "self.linear.weight.dtype": "self.dtype",
    "self.linear = nn.Linear(width, 2)": (
        "self.linear = nn.Linear(width, 2); self.dtype = self.linear.weight.dtype"
    ),
}


# %% wrong="replica-identity/parameters" about="a default" mistake="stale dtype" edits="reference"
{"self.linear.weight.dtype": "next(self.parameters(), torch.ones(1)).dtype"}


# %% wrong="replica-identity/parameters" about="the layer's parameters" mistake="asks parameters()" edits="reference"
{"self.linear.weight.dtype": "next(self.linear.parameters()).dtype"}


# %% right="replica-identity/parameters" about="divided first" edits="reference"
{"pixels.to(self.linear.weight.dtype) / 255": "(pixels / 255).to(self.linear.weight.dtype)"}


# %% right="replica-identity/parameters" about="a buffer" edits="reference"
{
    "self.linear.weight.dtype": "self.one",
    "self.linear = nn.Linear(width, 2)": (
        'self.linear = nn.Linear(width, 2); self.register_buffer("one", torch.ones(()))'
    ),
}


# %% [markdown] task="replica-identity/bound-method"
# `mode` is `"add"` or `"gate"`. Keep both working, with each replica using its own `linear`.


# %% answer="replica-identity/bound-method"
class Mixer(nn.Module):
    def __init__(self, width, mode):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.mix = {"add": self.add, "gate": self.gate}[mode]

    def add(self, x):
        return x + self.linear(x)

    def gate(self, x):
        return x * self.linear(x).sigmoid()

    def forward(self, x):
        return self.mix(x)


# %% reference="replica-identity/bound-method"
class Mixer(nn.Module):
    """Stores the method's name, and binds it at call time."""

    def __init__(self, width: int, mode: str) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.mode = mode

    def add(self, x: Tensor) -> Tensor:
        return x + self.linear(x)

    def gate(self, x: Tensor) -> Tensor:
        return x * self.linear(x).sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        return getattr(self, self.mode)(x)


# %% wrong="replica-identity/bound-method" about="a lambda" mistake="reaches the original" edits="reference"
{
    "self.mode = mode": "self.mode = lambda x: getattr(self, mode)(x)",
    "getattr(self, self.mode)(x)": "self.mode(x)",
}


# %% wrong="replica-identity/bound-method" about="rows sent to GPU 0" mistake="reaches the original" edits="reference"
{
    "self.mode = mode": "self.mode = getattr(self, mode)",
    "getattr(self, self.mode)(x)": "self.mode(x.cuda(0)).to(x.device)",
}


# %% wrong="replica-identity/bound-method" about="one mode" edits="reference"
{"self.mode = mode": 'self.mode = "add"', "getattr(self, self.mode)(x)": "self.add(x)"}


# %% right="replica-identity/bound-method" about="a plain function" edits="reference"
{
    "self.mode = mode": "self.mode = getattr(Mixer, mode)",
    "getattr(self, self.mode)(x)": "self.mode(self, x)",
}


# %% right="replica-identity/bound-method" about="a branch" edits="reference"
{
    "self.mode = mode": "self.mode = mode",
    "getattr(self, self.mode)(x)": 'self.add(x) if self.mode == "add" else self.gate(x)',
}


# %% [markdown] task="replica-identity/plain-list"
# Make this stack run under DataParallel, with all of its weights in `parameters()`.


# %% answer="replica-identity/plain-list"
class Stack(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.layers = [nn.Linear(width, width) for _ in range(depth)]

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x


# %% reference="replica-identity/plain-list"
class Stack(nn.Module):
    """A ModuleList is a submodule, so its layers are moved, trained, saved and replicated."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x


# %% wrong="replica-identity/plain-list" about="each on the GPU" mistake="layers not registered" edits="reference"
{
    "nn.ModuleList(nn.Linear(width, width) for _ in range(depth))": (
        "[nn.Linear(width, width).cuda() for _ in range(depth)]"
    )
}


# %% wrong="replica-identity/plain-list" about="moved in forward" mistake="layers not registered" edits="starter"
{"layer(x)": "layer.to(x.device)(x)"}


# %% wrong="replica-identity/plain-list" about="registered beside the list" mistake="reaches the original" edits="reference"
{
    "nn.ModuleList(nn.Linear(width, width) for _ in range(depth))": (
        "list(nn.ModuleList(nn.Linear(width, width) for _ in range(depth))); "
        "self.also = nn.ModuleList(self.layers)"
    )
}


# %% right="replica-identity/plain-list" about="Sequential" edits="reference"
{
    "nn.ModuleList(nn.Linear(width, width) for _ in range(depth))": (
        "nn.Sequential(*[nn.Linear(width, width) for _ in range(depth)])"
    )
}


# %% [markdown]
# ## One hook, many callers
#
# Hooks are shared too, and so is whatever they write to. **Predict:** what shape is saved for a
# batch of 8?

# %%
net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).cuda()
saved = {}
handle = net[1].register_forward_hook(lambda module, args, output: saved.update(features=output))
nn.DataParallel(net, device_ids=[0, 1])(x)
handle.remove()

print(tuple(saved["features"].shape), "on", saved["features"].device)

# %% [markdown]
# Half the batch. *Which* half depends on which thread finished last. If the model is yours, return
# the features from `forward` and let gather sort it out. Often it is not yours.

# %% [markdown] task="replica-identity/hooks"
# `layer` is somewhere inside `wrapped.module`, and runs once in each forward pass. Return its
# output for the whole batch during one call of `wrapped(x)`: on GPU 0, with the rows in order and
# the gradients intact, whichever replica finishes first. `wrapped.device_ids` starts with 0, and
# may go on in any order. With few rows, the last GPUs may get none. Leave no hook behind.


# %% answer="replica-identity/hooks"
def features_of(wrapped, layer, x):
    seen = {}

    def keep(module, args, output):
        seen["features"] = output

    handle = layer.register_forward_hook(keep)
    wrapped(x)
    handle.remove()
    return seen["features"]


# %% reference="replica-identity/hooks" listing=true
from dp_lessons.fixes.replica_identity import features_of


# %% wrong="replica-identity/hooks" about="in order of arrival" mistake="order of arrival" edits="reference"
{
    "[seen[gpu].to(x.device) for gpu in wrapped.device_ids if gpu in seen]": (
        "[t.to(x.device) for t in seen.values()]"
    )
}


# %% wrong="replica-identity/hooks" about="by GPU number" edits="reference"
{"wrapped.device_ids": "sorted(seen)"}


# %% wrong="replica-identity/hooks" about="not moved" mistake="shards on different GPUs" edits="reference"
{".to(x.device)": ""}


# %% wrong="replica-identity/hooks" about="detached" mistake="cuts the graph" edits="reference"
{"] = output": "] = output.detach()"}


# %% wrong="replica-identity/hooks" about="never removed" mistake="hook left behind" edits="reference"
{"with layer.register": "if layer.register"}


# %% wrong="replica-identity/hooks" about="unwrapped" mistake="avoids DataParallel" edits="reference"
{"        wrapped(x)": "        wrapped.module(x)"}


# %% right="replica-identity/hooks" about="a list, sorted and gathered"
def features_of(wrapped, layer, x):
    outputs = []
    handle = layer.register_forward_hook(lambda m, a, out: outputs.append(out))
    wrapped(x)
    handle.remove()
    place = lambda t: wrapped.device_ids.index(t.device.index)
    return nn.parallel.gather(sorted(outputs, key=place), 0)


# %% [markdown]
# ## False alarms
#
# Old threads blame several things that are fine today: tied weights, `ParameterList` and
# `ParameterDict`, weight and spectral norm, and a bare `.cuda()` inside `forward`, where the
# current device is the replica's own.
#
# ## Remember
#
# Inside `forward`, reach weights **through `self`, by name, at call time**. A bound method, a
# closure or a plain list made earlier still points at the original, and `parameters()` is empty.
# Whatever is not replicated is **shared between threads**.
#
# ## Sources
#
# - `_replicate_for_data_parallel` in `torch/nn/modules/module.py`.
# - Further reading: `torch/nn/parallel/parallel_apply.py`, which starts the threads.
#
# Next: [08 · The wrapper and the batch axis](08_wrapper_and_batch_axis.ipynb)
