# %% [markdown]
# # 05 · Tensor or Parameter
#
# Meta-learning again. MAML trains a model to *learn quickly*: take a gradient step on a few
# examples to get "fast" weights, score those, and backpropagate through the step to the ordinary,
# "slow" weights. So a layer needs two sets of weights at once.
#
# A popular trick hangs the fast weight on the slow one, as `weight.fast`. Someone tried it on two
# GPUs, and their thread never got a working answer. You are going to write one.
#
# **You will be able to** say what a replica's weights are, run a model with other weights on
# several GPUs, and differentiate through a gradient step.

# %% role="setup"
import dp_lessons

# %% role="setup"
import copy
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

dp_lessons.use_gpus(2)

# %% [markdown]
# ## The symptom

# %% role="setup" listing=true
from dp_lessons.lessons.tensor_vs_parameter import ForumLinear

# %% [markdown]
# **Predict:** replica 0 shares its memory with the original. So will only replica 1 fail?

# %%
layer = ForumLinear(3, 2).cuda()
layer.weight.fast, layer.bias.fast = 0.9 * layer.weight, 0.9 * layer.bias
wrapped = nn.DataParallel(layer, device_ids=[0, 1])
x = torch.randn(8, 3).cuda()

with dp_lessons.expect_error(AttributeError):
    wrapped(x)

# %% [markdown]
# `'Tensor' object`? We made a Parameter.
#
# ## Look inside
#
# Three facts to reason from. A gradient computed on GPU 1 has to travel back to your parameter, so
# with gradients on, **all** the replicas' weights come out of one differentiable operation. With
# gradients off there is no such need, and GPU 0 is simply handed your own tensors. And a module
# registers only true Parameters, while a copy of one keeps only what torch knows about.

# %% [markdown] task="tensor-vs-parameter/inspect"
# A `ForumLinear` is replicated on 2 GPUs, with gradients on unless the line says otherwise. `True`
# or `False`?

# %% answer="tensor-vs-parameter/inspect"
facts = {
    "replica 0's weight is a Parameter": ...,
    "replica 1's weight has a grad_fn": ...,
    "replica 1's parameters() yields something": ...,
    "under no_grad, replica 0's weight has .fast": ...,
    "under no_grad, replica 1's weight has .fast": ...,
    "a deepcopy's weight has .fast": ...,
}


# %% reference="tensor-vs-parameter/inspect"
facts = {
    "replica 0's weight is a Parameter": False,  # an output of the copy, like all the others
    "replica 1's weight has a grad_fn": True,  # which is how gradients get home
    "replica 1's parameters() yields something": False,
    "under no_grad, replica 0's weight has .fast": True,  # handed the original itself
    "under no_grad, replica 1's weight has .fast": False,
    "a deepcopy's weight has .fast": False,
}


# %% wrong="tensor-vs-parameter/inspect" about="replica 0 is the original" mistake="mispredicts replica 0's weight is a Parameter" edits="reference"
{'Parameter": False': 'Parameter": True'}


# %%
for grad in (True, False):
    with torch.set_grad_enabled(grad):
        replicas = wrapped.replicate(layer, [0, 1])
    for i, replica in enumerate(replicas):
        w = replica.weight
        print(
            f"grad {'on ' if grad else 'off'}  replica {i}: {type(w).__name__:9}",
            f".fast: {hasattr(w, 'fast')!s:5}  grad_fn: {w.grad_fn and w.grad_fn.name()}",
            f" parameters(): {len(list(replica.parameters()))}",
        )
print("deepcopy keeps .fast:", hasattr(copy.deepcopy(layer).weight, "fast"))

# %%
dp_lessons.trace(wrapped, x)

# %% [markdown]
# The thread asked whether replicas could be given real Parameters. They must not be: a Parameter is
# a leaf of the graph, so gradients would stop there and be thrown away with the replica. A
# replica's weight is the *output* of a differentiable copy. It has your values and none of your
# attributes. Replica 0 under `no_grad` is the one exception, which makes this bug look different in
# evaluation. Even `copy.deepcopy` drops `.fast`, so the trick was fragile all along.
#
# ## The fix
#
# Torch has a tool for running a module with other weights. It swaps them in by name for one call,
# and gradients flow to whatever you passed:

# %%
plain = nn.Linear(3, 2).cuda()
fast = {name: 0.9 * p for name, p in plain.named_parameters()}
functional_call(plain, fast, (x,)).shape

# %% [markdown]
# **Predict:** so can we just do that to the wrapper?

# %%
with dp_lessons.expect_error(RuntimeError):
    functional_call(
        nn.DataParallel(plain, device_ids=[0, 1]),
        {f"module.{name}": w for name, w in fast.items()},
        (x,),
    )

# %% [markdown]
# No. The *stateless API* is `functional_call`, and it refuses any module that is itself a
# DataParallel, before it runs anything. It does work **inside** a replica. But remember that it
# swaps weights in the module that you give it. If all the threads give it the same module, they
# overwrite each other's.

# %% [markdown] task="tensor-vs-parameter/carry"
# `model` is an `nn.Sequential` of `Linear` and `Tanh` layers on GPU 0, and `fast` maps each of its
# parameters' names to a tensor. Return the output that those weights give, computed in the replicas
# of a DataParallel over all GPUs.
#
# Gradients must reach the tensors in `fast`, it must work for any number of rows and under
# `no_grad`, and the model must be left with the parameters and `state_dict()` it had. There are at
# least three good answers; rewrite as much as you like.


# %% answer="tensor-vs-parameter/carry"
class WithFast(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        for layer in self.model:
            if isinstance(layer, nn.Linear):
                x = F.linear(x, layer.weight.fast, layer.bias.fast)
            else:
                x = layer(x)
        return x


def run_fast(model, fast, x):
    for name, parameter in model.named_parameters():
        parameter.fast = fast[name]
    return nn.DataParallel(WithFast(model))(x)


# %% reference="tensor-vs-parameter/carry" listing=true
from dp_lessons.fixes.tensor_vs_parameter import WithFast, run_fast


# %% wrong="tensor-vs-parameter/carry" about="new Parameters" mistake="cuts the graph" edits="reference"
{
    'self.register_buffer(f"fast{i}", weight, persistent=False)': (
        'setattr(self, f"fast{i}", nn.Parameter(weight))'
    )
}


# %% wrong="tensor-vs-parameter/carry" about="detached" mistake="cuts the graph" edits="reference"
{", weight, p": ", weight.detach(), p"}


# %% wrong="tensor-vs-parameter/carry" about="plain attributes" mistake="fast weights stay on GPU 0" edits="reference"
{
    'self.register_buffer(f"fast{i}", weight, persistent=False)': (
        'setattr(self, f"fast{i}", weight)'
    )
}


# %% wrong="tensor-vs-parameter/carry" about="getattr with a default" mistake="falls back to the slow weights" edits="starter"
{
    "layer.weight.fast": 'getattr(layer.weight, "fast", layer.weight)',
    "layer.bias.fast": 'getattr(layer.bias, "fast", layer.bias)',
}


# %% wrong="tensor-vs-parameter/carry" about="load_state_dict" mistake="cuts the graph"
def run_fast(model, fast, x):
    model.load_state_dict(fast)
    return nn.DataParallel(model)(x)


# %% wrong="tensor-vs-parameter/carry" about="functional_call on the wrapper" mistake="functional_call on the wrapper"
def run_fast(model, fast, x):
    fast = {"module." + name: w for name, w in fast.items()}
    return functional_call(nn.DataParallel(model), fast, x)


# %% wrong="tensor-vs-parameter/carry" about="one model for all" mistake="fast weights stay on GPU 0"
def run_fast(model, fast, x):
    class Swaps(nn.Module):
        def forward(self, x):
            moved = {name: w.to(x.device) for name, w in fast.items()}
            return functional_call(model, moved, x)

    return nn.DataParallel(Swaps())(x)


# %% wrong="tensor-vs-parameter/carry" about="a keyword" mistake="keyword on a short batch" edits="reference"
{"(self, x: Tensor)": "(self, x, lend)", "fast))(x)": "fast))(x, lend=True)"}


# %% wrong="tensor-vs-parameter/carry" about="one GPU" mistake="avoids DataParallel"
run_fast = functional_call


# %% right="tensor-vs-parameter/carry" about="functional_call on a parent"
def run_fast(model, fast, x):
    fast = {"0.module." + name: w for name, w in fast.items()}
    return functional_call(nn.Sequential(nn.DataParallel(model)), fast, x)


# %% right="tensor-vs-parameter/carry" about="an argument, and functional_call in the replica"
class Borrower(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, stacks):
        return functional_call(self.model, {k: v[0] for k, v in stacks.items()}, x)


def run_fast(model, fast, x):
    n = torch.cuda.device_count()
    stacks = {name: w.expand(n, *w.shape) for name, w in fast.items()}
    return nn.DataParallel(Borrower(model))(x, stacks)


# %% right="tensor-vs-parameter/carry" about="buffers on the layers" edits="starter"
{
    "layer.weight.fast, layer.bias.fast": "layer.fast_weight, layer.fast_bias",
    "parameter.fast = fast[name]": (
        'index, kind = name.split("."); model[int(index)].register_buffer("fast_" '
        "+ kind, fast[name], persistent=False)"
    ),
}


# %% [markdown]
# ## The whole algorithm
#
# One MAML step adapts on a task's *support* examples and is scored on its *query* examples:
#
# ```
# g    = gradient of support_loss at slow
# fast = slow - inner_lr * g
# loss = query_loss(fast)
# ```
#
# The loss depends on `slow` in two ways: directly, and through `g`. So the exact *meta-gradient* is
#
# ```
# (1 - inner_lr * dg/dslow) * (gradient of query_loss at fast)
# ```
#
# `dg/dslow` is a second derivative, which is why this is called *second order*.
# `torch.autograd.grad` returns `g` as a constant, unless you pass `create_graph=True`.

# %% alt="MAML's graph. The slow weights reach the fast ones directly, and through the support loss and its gradient g. That second path exists only with create_graph=True."
from dp_lessons.render.diagram import diagram

diagram(
    {
        "slow": (0, 0, "slow"),
        "inner": (0, 1.1, "support loss"),
        "g": (3.4, 1.1, "g"),
        "fast": (3.4, 0, "fast"),
        "outer": (5, 0, "query loss"),
    },
    [("slow", "inner", ""), ("slow", "fast", ""), ("g", "fast", ""), ("fast", "outer", "")],
    dashed=[("inner", "g", "create_graph=True")],
)

# %% [markdown]
# Here is the trap. Without the dashed arrow, the **loss** is exactly the same, and only its
# gradient differs. That version is called *first order*.

# %% [markdown] task="tensor-vs-parameter/maml"
# This version uses one GPU, and is first order. Make both the support and the query pass run in
# replicas on all GPUs, and make `maml_loss(...).backward()` give the exact, second-order gradient.
# Leave the model's weights as they were. You may call your `run_fast`.


# %% answer="tensor-vs-parameter/maml"
def maml_loss(model, support, query, inner_lr):  # support and query are (x, y) pairs on GPU 0
    slow = dict(model.named_parameters())
    inner = F.mse_loss(model(support[0]), support[1])
    grads = torch.autograd.grad(inner, list(slow.values()))
    fast = {name: slow[name] - inner_lr * g for name, g in zip(slow, grads, strict=True)}
    return F.mse_loss(functional_call(model, fast, (query[0],)), query[1])


# %% reference="tensor-vs-parameter/maml" listing=true
from dp_lessons.fixes.tensor_vs_parameter import maml_loss


# %% wrong="tensor-vs-parameter/maml" about="first order" mistake="first order only" edits="reference"
{", create_graph=True": ""}


# %% wrong="tensor-vs-parameter/maml" about="no adaptation" mistake="falls back to the slow weights" edits="reference"
{"(parent, fast,": "(parent, slow,"}


# %% wrong="tensor-vs-parameter/maml" about="one GPU" mistake="avoids DataParallel" edits="starter"
{"values()))": "values()), create_graph=True)"}


# %% wrong="tensor-vs-parameter/maml" about="only the query pass" mistake="avoids DataParallel" edits="reference"
{"parent(support[0])": "model(support[0])"}


# %% right="tensor-vs-parameter/maml" about="a closure over the weights"
class Borrower(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, fetch):
        return functional_call(self.model, fetch(x.device), (x,))


def maml_loss(model, support, query, inner_lr):
    def loss(weights, x, y):
        fetch = lambda device: {k: w.to(device) for k, w in weights.items()}
        return (nn.DataParallel(Borrower(model))(x, fetch) - y).square().mean()

    slow = dict(model.named_parameters())
    inner = loss(slow, *support)
    found = torch.autograd.grad(inner, [*slow.values()], create_graph=True)
    grads = dict(zip(slow, found))
    return loss({k: slow[k] - inner_lr * grads[k] for k in slow}, *query)


# %% [markdown]
# ## Watch it learn to learn
#
# Each task is a sine wave with its own height and phase. We meta-train with *your* `maml_loss` for
# a few seconds, then show the model ten points of a wave that it has never seen. Try it with the
# first-order starter as well: with steps this large, it does not get far.


# %%
def sample(height, phase, points):
    x = torch.rand(points, 1).cuda() * 4 - 2
    return x, height * (x + phase).sin()


torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
net.cuda()
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
for _ in range(200):
    task = 0.5 + 1.5 * torch.rand(1).item(), 2 * torch.rand(1).item() - 1
    optimizer.zero_grad()
    maml_loss(net, sample(*task, 32), sample(*task, 32), inner_lr=0.1).backward()
    optimizer.step()

# %% alt="A new sine wave, ten points of it, and the model's curve before adapting and after 1 and 5 steps."
grid = torch.linspace(-2, 2, 100).view(-1, 1)
x_seen = torch.linspace(-1.8, 1.8, 10).view(-1, 1).cuda()
y_seen = 1.8 * (x_seen + 0.8).sin()

plt.figure(figsize=(7, 3))
plt.plot(grid, 1.8 * (grid + 0.8).sin(), color="lightgrey", linewidth=5, label="the new wave")
plt.plot(x_seen.cpu(), y_seen.cpu(), "k.", label="what it is shown")
weights = dict(net.named_parameters())
styles = {0: (":", "before adapting"), 1: ("--", "after 1 step"), 5: ("-", "after 5 steps")}
for step in range(6):
    if step in styles:
        curve = functional_call(net, weights, (grid.cuda(),)).detach().cpu()
        plt.plot(grid, curve, styles[step][0], label=styles[step][1])
    loss = F.mse_loss(functional_call(net, weights, (x_seen,)), y_seen)
    grads = torch.autograd.grad(loss, list(weights.values()))
    weights = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), grads, strict=True)}
plt.legend(loc="center left", bbox_to_anchor=(1, 0.5))
plt.show()

# %% [markdown]
# That makes five forum failures out of five. For the record, here is the answer that the thread
# never got:

# %%
dp_lessons.diagnose(layer, (x,))

# %% [markdown]
# ## Remember
#
# In training, a replica's weights are **plain tensors**, fresh from a differentiable copy: no
# attributes of yours, and nothing in `parameters()`. To run with other weights, pass them in a way
# that keeps gradients (buffers, arguments or `functional_call`), and compare the **gradients**, not
# only the loss. DDP does not support `torch.autograd.grad`: [lesson 13](13_silent_drift.ipynb) has
# MAML on several ranks.
#
# ## Sources
#
# - The PyTorch forum's thread "nn.DataParallel replicating torch.Tensor instead nn.Parameters for
#   network weight and bias".
# - `help(functional_call)`, and `create_graph` in `help(torch.autograd.grad)`.
# - Further reading: `Broadcast` in `torch/nn/parallel/_functions.py`.
#
# Next: [06 · Gather](06_gather.ipynb)
