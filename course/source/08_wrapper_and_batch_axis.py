# %% [markdown]
# # 08 · The wrapper and the batch axis
#
# Every model in this lesson is sound. The bugs are in the code around it, which forgets two things:
# the wrapper is not your model, and it has a fixed idea of where your batch is.
#
# **You will be able to** save, load and call a wrapped model, choose its GPUs, and pass it
# sequences and lists.

# %% role="setup"
import dp_lessons

# %% role="setup"
from collections.abc import Mapping

import torch
from torch import Tensor, nn

dp_lessons.use_gpus(2)

# %% role="setup" listing=true
from dp_lessons.lessons.wrapper_and_batch_axis import Embedder

# %% [markdown]
# ## The checkpoint that would not load
#
# You train on the cluster, and load the result on your laptop.

# %%
torch.manual_seed(0)
wrapped = nn.DataParallel(Embedder(3).cuda(), device_ids=[0, 1])
checkpoint = wrapped.state_dict()

fresh = Embedder(3)
with dp_lessons.expect_error(RuntimeError):
    fresh.load_state_dict(checkpoint)

# %% [markdown]
# The wrapper is a module with one child, named `module`. A search of the web suggests
# `strict=False`. **Predict:** how many of the four tensors does that load?

# %%
fresh.load_state_dict(checkpoint, strict=False)
sum(torch.equal(a, b.cpu()) for a, b in zip(fresh.parameters(), wrapped.parameters(), strict=True))

# %% [markdown]
# The cure is to save `wrapped.module.state_dict()`. But you cannot choose how other people saved
# theirs.

# %% [markdown] task="wrapper-and-batch-axis/checkpoints"
# Load the checkpoint into the model, in all four cases: the model may be wrapped or not, and so may
# the one that was saved. Layers can have any name but `module` itself: `se_module`, say. A
# checkpoint that really does not fit must still raise, and the caller's dict must stay as it is.


# %% answer="wrapper-and-batch-axis/checkpoints"
def load_weights(model, checkpoint):
    model.load_state_dict(checkpoint)


# %% reference="wrapper-and-batch-axis/checkpoints" listing=true
from dp_lessons.fixes.wrapper_and_batch_axis import load_weights


# %% wrong="wrapper-and-batch-axis/checkpoints" about="replace" mistake="mangles names" edits="reference"
{'key.removeprefix("module.")': 'key.replace("module.", "")'}


# %% wrong="wrapper-and-batch-axis/checkpoints" about="by position" mistake="not strict" edits="reference"
{
    '{key.removeprefix("module."): value for key, value in checkpoint.items()}': (
        "dict(zip(bare.state_dict(), checkpoint.values()))"
    )
}


# %% wrong="wrapper-and-batch-axis/checkpoints" about="lstrip" mistake="mangles names" edits="reference"
{'key.removeprefix("module.")': 'key.lstrip("module.")'}


# %% wrong="wrapper-and-batch-axis/checkpoints" about="strict=False" mistake="loads nothing" edits="starter"
{"state_dict(checkpoint)": "state_dict(checkpoint, strict=False)"}


# %% wrong="wrapper-and-batch-axis/checkpoints" about="stripped and lenient" mistake="not strict" edits="reference"
{"state_dict(checkpoint)": "state_dict(checkpoint, False)"}


# %% right="wrapper-and-batch-axis/checkpoints" about="adds the prefix instead"
def load_weights(model, checkpoint):
    wrapped = model if hasattr(model, "module") else nn.DataParallel(model)
    prefix = "" if next(iter(checkpoint)).startswith("module.") else "module."
    wrapped.load_state_dict({prefix + k: v for k, v in checkpoint.items()})


# %% [markdown]
# ## The method that vanished

# %%
x = torch.randn(8, 3).cuda()
with dp_lessons.expect_error(AttributeError):
    wrapped.embed(x)

# %% [markdown]
# `wrapped.module.embed(x)` gives the right answer. **Predict:** on how many GPUs?
#
# One. Only a call of the wrapper itself is spread out, and it runs `forward`.

# %% [markdown] task="wrapper-and-batch-axis/custom-method"
# `wrapped` holds an `Embedder`. Return `embed(x)`, with its gradients, computed in replicas on all
# GPUs. `wrapped(x)` must work as before afterwards.


# %% answer="wrapper-and-batch-axis/custom-method"
def embed_all(wrapped, x):
    return wrapped.embed(x)


# %% reference="wrapper-and-batch-axis/custom-method" listing=true
from dp_lessons.fixes.wrapper_and_batch_axis import CallsMethod, embed_all


# %% wrong="wrapper-and-batch-axis/custom-method" about=".module" mistake="avoids DataParallel" edits="reference"
{
    (
        'return nn.DataParallel(CallsMethod(wrapped.module, "embed"), wrapped.device_ids)(x)'
    ): "return wrapped.module.embed(x)"
}


# %% wrong="wrapper-and-batch-axis/custom-method" about="forward replaced" mistake="bound to the original" edits="reference"
{
    (
        'return nn.DataParallel(CallsMethod(wrapped.module, "embed"), wrapped.device_ids)(x)'
    ): "wrapped.module.forward = wrapped.module.embed; return wrapped(x)"
}


# %% wrong="wrapper-and-batch-axis/custom-method" about="head removed" mistake="changes the model" edits="reference"
{
    (
        'return nn.DataParallel(CallsMethod(wrapped.module, "embed"), wrapped.device_ids)(x)'
    ): "wrapped.module.head = nn.Identity(); return wrapped(x)"
}


# %% right="wrapper-and-batch-axis/custom-method" about="the layers, wrapped anew" edits="reference"
{
    (
        'return nn.DataParallel(CallsMethod(wrapped.module, "embed"), wrapped.device_ids)(x)'
    ): "return nn.DataParallel(wrapped.module.encoder)(x).tanh()"
}


# %% right="wrapper-and-batch-axis/custom-method" about="the four steps"
def embed_all(wrapped, x):
    shards = nn.parallel.scatter(x, wrapped.device_ids)
    replicas = nn.parallel.replicate(wrapped.module, wrapped.device_ids[: len(shards)])
    outputs = nn.parallel.parallel_apply([r.embed for r in replicas], shards)
    return nn.parallel.gather(outputs, 0)


# %% [markdown]
# ## Somebody else has GPU 0
#
# **Predict:** does this fail when it is wrapped, or when it is called?

# %%
with dp_lessons.simulated_gpus(4):
    polite = nn.DataParallel(Embedder(3).cuda(), device_ids=[2, 3])
    print("wrapped without complaint")
    with dp_lessons.expect_error(RuntimeError):
        polite(torch.randn(8, 3))

# %% [markdown] task="wrapper-and-batch-axis/first-device"
# `model` and `x` start on the CPU. Run the model under DataParallel on just the GPUs in
# `device_ids`, which may come in any order, and return the output on the first of them. Put nothing
# on any other GPU, even for a moment.


# %% answer="wrapper-and-batch-axis/first-device"
def run_on(model, x, device_ids):
    return nn.DataParallel(model.cuda(), device_ids)(x.cuda())


# %% reference="wrapper-and-batch-axis/first-device"
def run_on(model: nn.Module, x: Tensor, device_ids: list[int]) -> Tensor:
    """The model must live on the first GPU of the list. Scatter fetches `x` from anywhere."""
    return nn.DataParallel(model.cuda(device_ids[0]), device_ids)(x)


# %% wrong="wrapper-and-batch-axis/first-device" about="x by way of GPU 0" mistake="visits GPU 0" edits="reference"
{"device_ids)(x)": "device_ids)(x.cuda())"}


# %% wrong="wrapper-and-batch-axis/first-device" about="the lowest GPU" mistake="model on the wrong GPU" edits="reference"
{"device_ids[0]": "min(device_ids)"}


# %% wrong="wrapper-and-batch-axis/first-device" about="all GPUs" mistake="other GPUs" edits="reference"
{"model.cuda(device_ids[0]), device_ids": "model.cuda()"}


# %% right="wrapper-and-batch-axis/first-device" about="the current device"
def run_on(model, x, device_ids):
    with torch.cuda.device(device_ids[0]):
        return nn.DataParallel(model, device_ids=device_ids).cuda()(x.cuda())


# %% [markdown]
# ## When dimension 0 is not the batch
#
# Torch's recurrent layers put **time** first unless told otherwise. **Predict:** 6 steps of 4
# sequences go through a wrapped GRU. Is the output's shape right? Are its values?

# %%
gru = nn.GRU(3, 2).cuda()
sequences = torch.randn(6, 4, 3).cuda()
serial, parallel = gru(sequences)[0], nn.DataParallel(gru, device_ids=[0, 1])(sequences)[0]

print("shapes:", tuple(serial.shape), tuple(parallel.shape))
for step, gap in enumerate((serial - parallel).abs().amax((1, 2)).tolist()):
    print(f"step {step}: off by {gap:.2f}", "#" * round(40 * gap))

# %% [markdown]
# GPU 1 got the second half of every sequence, and began it with no memory of the first.
# `nn.DataParallel(model, dim=1)` would cut and join along another axis. If you also pass a state,
# you at least get an exception, because a state is `(layers, rows, size)` even with
# `batch_first=True`:

# %% role="setup" listing=true
from dp_lessons.lessons.wrapper_and_batch_axis import Speaker

# %%
state, volume = torch.zeros(2, 4, 4).cuda(), torch.ones(4).cuda()
speaker = nn.DataParallel(Speaker(3).cuda(), device_ids=[0, 1])
with dp_lessons.expect_error(RuntimeError):
    speaker(sequences, state, volume)
dp_lessons.trace(speaker, sequences, state, volume)

# %% [markdown]
# On real GPUs, a wrapped recurrent layer may also warn that its weights are "not part of single
# contiguous chunk of memory". cuDNN wants them in one block, and a replica's are separate copies.
# The results are right. Call `self.gru.flatten_parameters()` at the start of `forward` to end the
# warning. Simulated GPUs have no cuDNN, so you will not see it on them.

# %% [markdown] task="wrapper-and-batch-axis/time-first"
# `model` is a `Speaker`, and `volume` has shape `(rows,)`. Return the `(out, state)` that one GPU
# would, with the rows shared between all GPUs. Do not change the model.


# %% answer="wrapper-and-batch-axis/time-first"
def speak(model, x, state, volume):
    return nn.DataParallel(model)(x, state, volume)


# %% reference="wrapper-and-batch-axis/time-first"
def speak(model: nn.Module, x: Tensor, state: Tensor, volume: Tensor) -> tuple[Tensor, Tensor]:
    """One axis serves for every input and output, so the rows go on axis 1 everywhere."""
    return nn.DataParallel(model, dim=1)(x, state, volume[None])


# %% wrong="wrapper-and-batch-axis/time-first" about="only dim=1" mistake="one axis for all" edits="reference"
{"volume[None]": "volume"}


# %% wrong="wrapper-and-batch-axis/time-first" about="only x transposed" mistake="cuts the wrong axis" edits="reference"
{", dim=1)(x,": ")(x.transpose(0, 1),", "[None]": ""}


# %% right="wrapper-and-batch-axis/time-first" about="rows first outside"
class RowsFirst(nn.Sequential):
    def forward(self, x, state, volume):
        results = self[0](x.transpose(0, 1), state.transpose(0, 1).contiguous(), volume)
        return [t.transpose(0, 1) for t in results]


def speak(model, x, state, volume):
    wrapped = nn.DataParallel(RowsFirst(model))
    results = wrapped(x.transpose(0, 1), state.transpose(0, 1), volume)
    return [t.transpose(0, 1) for t in results]


# %% [markdown]
# ## When the batch is not a tensor
#
# Lesson 04 was about tensors that are cut and should not be. This is the reverse. Scatter looks
# *inside* a list for tensors, but never cuts the list itself, whether you pass it by position or as
# a keyword.

# %% role="setup" listing=true
from dp_lessons.lessons.wrapper_and_batch_axis import Multilingual

# %% [markdown]
# **Predict:** which language does row 2 get?

# %%
dp_lessons.diagnose(Multilingual(3), (torch.randn(4, 3), ["de", "de", "ja", "fr"]))

# %% [markdown] task="wrapper-and-batch-axis/lists"
# `model` is a `Multilingual`. Return what one GPU would, with the rows shared between all GPUs, for
# any number of rows. Do not change the model; you may put a module of your own around it.


# %% answer="wrapper-and-batch-axis/lists"
def translate(model, x, languages):
    return nn.DataParallel(model)(x, languages)


# %% reference="wrapper-and-batch-axis/lists"
class PicksItsRows(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, rows: Tensor, languages: list[str]) -> Tensor:
        return self.model(x, [languages[i] for i in rows.tolist()])


def translate(model: nn.Module, x: Tensor, languages: list[str]) -> Tensor:
    """Row numbers are cut along with `x`, and tell each replica its part of the list."""
    return nn.DataParallel(PicksItsRows(model))(x, torch.arange(len(x)), languages)


# %% wrong="wrapper-and-batch-axis/lists" about="offset by shard size" edits="reference"
{"[languages[i] for i in rows.tolist()]": "languages[x.device.index * len(x) :]"}


# %% wrong="wrapper-and-batch-axis/lists" about="a tuple" mistake="list not split" edits="starter"
{"(x, languages)": "(x, tuple(languages))"}


# %% right="wrapper-and-batch-axis/lists" about="languages as numbers" edits="reference"
{
    "torch.arange(len(x)), languages": (
        "torch.tensor([list(model.heads).index(n) for n in languages]), list(model.heads)"
    )
}


# %% [markdown]
# ## Remember
#
# Your model is `wrapped.module`: save that, and keep it on `device_ids[0]`. Only `forward` runs in
# parallel. The wrapper cuts **tensors**, all along **one axis**, so whatever has an entry for each
# row must be a tensor with its rows on that axis.
#
# ## Sources
#
# - `dim` and `device_ids` in `help(nn.DataParallel)`, and the shapes in `help(nn.GRU)`.
# - Further reading: `flatten_parameters` in `torch/nn/modules/rnn.py`.
#
# Next: [09 · Moving to DDP](09_moving_to_ddp.ipynb)
