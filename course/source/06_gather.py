# %% [markdown]
# # 06 · Gather
#
# GPU 0 keeps running out of memory, because every replica's logits are gathered there. The usual
# advice is to compute the loss *inside* the model and return one number. You try it, and
# `backward()` refuses.
#
# **You will be able to** predict what gather makes of any output, and compute a loss that does not
# depend on the number of GPUs.

# %% role="setup"
import dp_lessons

# %% role="setup"
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

dp_lessons.use_gpus(2)

# %% [markdown]
# ## Why GPU 0 fills up
#
# One step of a classifier with many classes, with the loss computed after the gather:

# %%
with dp_lessons.watch_memory() as memory:
    classifier = nn.DataParallel(nn.Linear(16, 2048).cuda(), device_ids=[0, 1])
    labels = torch.randint(2048, (256,)).cuda()
    F.cross_entropy(classifier(torch.randn(256, 16).cuda()), labels).backward()
memory

# %% [markdown]
# GPU 1 holds only its own shard's logits. GPU 0 holds everybody's, several times over.
#
# ## The symptom

# %% role="setup" listing=true
from dp_lessons.lessons.gather import Returns

# %% [markdown]
# **Predict:** each replica returns the mean of its shard. What does the wrapper return?

# %%
x = torch.tensor([1.0, 1, 1, 6, 6], requires_grad=True).cuda()
wrapped = nn.DataParallel(Returns(lambda shard: shard.mean()[None]), device_ids=[0, 1])
loss = wrapped(x)
print(loss)

with dp_lessons.expect_error(RuntimeError):
    loss.backward()

# %% [markdown]
# ## Look inside
#
# Gather does one thing: it joins GPU tensors along dimension 0, looking for them inside tuples,
# lists and dicts. It does not know that these are means, or sums, or rows. (Given bare scalars it
# makes a vector of them too, with a warning.)

# %%
dp_lessons.trace(wrapped, x)

# %% [markdown] task="gather/outputs"
# `x` has shape `(6, 3)`, there are 2 GPUs, and `forward` returns each of these in turn. Give the
# shape that comes back, as a tuple, or `"raises"`.

# %% answer="gather/outputs"
gathered = {
    "x.sum()": ...,
    "x.sum(0)": ...,
    "x @ x.T": ...,
    "x.sum().item()": ...,
    "x.cpu()": ...,
    "a dataclass holding x": ...,
}


# %% reference="gather/outputs"
gathered = {
    "x.sum()": (2,),  # one entry a replica
    "x.sum(0)": (6,),  # two vectors of 3, end to end
    "x @ x.T": (6, 3),  # each shard against itself only
    "x.sum().item()": "raises",
    "x.cpu()": "raises",
    "a dataclass holding x": "raises",
}


# %% wrong="gather/outputs" about="sums are summed" mistake="mispredicts x.sum(0)" edits="reference"
{"(6,)": "(3,)"}


# %% [markdown]
# ## The fix that everyone uses
#
# Call `.mean()` on the vector. **Predict:** is that the mean of `[1, 1, 1, 6, 6]`?

# %%
print("mean of the batch:", x.mean().item())
print("mean of the means:", loss.mean().item())

# %% [markdown]
# The shards were 3 and 2 rows long. With padded sequences it is worse, because even equal shards
# hold different numbers of real tokens. Here is how much each token counts for, in a batch sorted
# by length:

# %% alt="The weight of each token in a batch sorted by length. Those on GPU 1 count about four times as much as those on GPU 0."
lengths = torch.tensor([12, 11, 10, 9, 4, 3, 2, 1])
real = (torch.arange(12) < lengths[:, None]).float()
say = torch.cat([shard / shard.sum() / 2 for shard in real.chunk(2)]) * real.sum()

plt.figure(figsize=(6.5, 2.8))
plt.pcolormesh(say.where(real > 0, torch.nan), cmap="Oranges", vmin=0, edgecolors="white")
plt.axhline(4, color="black", linestyle="--")
plt.yticks([2, 6], [f"GPU 0: weight {say[0, 0]:.2f}", f"GPU 1: weight {say[4, 0]:.2f}"])
plt.ylim(8, 0)
plt.xlabel("token")
plt.colorbar(label="weight (should be 1)")
plt.show()

# %% [markdown] task="gather/mean-loss"
# Make `mean_loss` return the mean cross-entropy over the batch's real tokens, as one GPU would,
# with its gradients. A target of `-100` marks padding, and a shard may hold nothing else. The
# logits must stay on their GPUs: gather at most one number for each token.


# %% answer="gather/mean-loss"
class TokenLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, target):  # target: (rows, steps)
        logits = self.model(x)  # (rows, steps, classes)
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())[None]


def mean_loss(model, x, target):
    return nn.DataParallel(TokenLoss(model))(x, target).mean()


# %% reference="gather/mean-loss" listing=true
from dp_lessons.fixes.gather import TokenLoss, mean_loss


# %% wrong="gather/mean-loss" about="by rows" mistake="mean of means" edits="starter"
{
    "(x, target).mean()": (
        "(x, target) @ (torch.stack([s.sum() for s in (target > "
        "-999).chunk(torch.cuda.device_count())]) / (target > -999).sum())"
    )
}


# %% wrong="gather/mean-loss" about="means by tokens" mistake="NaN from an empty shard" edits="starter"
{
    "(x, target).mean()": (
        "(x, target) @ (torch.stack([s.sum() for s in (target >= "
        "0).chunk(torch.cuda.device_count())]) / (target >= 0).sum())"
    )
}


# %% wrong="gather/mean-loss" about="padding counted" mistake="counts padding" edits="reference"
{"(target != -100).sum()": "target.numel()"}


# %% wrong="gather/mean-loss" about="loss outside" mistake="gathers the logits"
mean_loss = lambda m, x, y: F.cross_entropy(nn.DataParallel(m)(x).transpose(1, 2), y)


# %% right="gather/mean-loss" about="a loss for each token" edits="reference"
{'"sum")[None]': '"none")'}


# %% right="gather/mean-loss" about="sum and count" edits="reference"
{
    '"sum")[None]': '"sum"), (target >= 0).sum()',
    "return nn.Data": "total, count = nn.Data",
    ".sum() / (target != -100).sum()": "; return total.sum() / count.sum()",
}


# %% [markdown]
# ## What gather can open
#
# Tuples, named tuples, lists and dicts, with GPU tensors or `None` at the leaves. It treats
# anything else as one more container, and says so in its own way:

# %%
with dp_lessons.expect_error(TypeError):
    nn.DataParallel(Returns(lambda shard: shard.sum().item()), device_ids=[0, 1])(x)

with dp_lessons.expect_error(AssertionError):
    nn.DataParallel(Returns(lambda shard: shard.cpu()), device_ids=[0, 1])(x)

# %% [markdown] task="gather/containers"
# Make this classifier work under DataParallel. Callers must still be able to write `out.logits`,
# `out.label` and `out.confidence`. All three become tensors with one entry (for `logits`, one row)
# for each row of the batch, and `logits` keeps its gradient.


# %% answer="gather/containers"
@dataclass
class Prediction:
    logits: Tensor
    label: Tensor
    confidence: float


class Classifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, 4)

    def forward(self, x):
        logits = self.linear(x)
        confidence, label = logits.softmax(1).max(1)
        return Prediction(logits, label.cpu(), confidence.mean().item())


# %% reference="gather/containers"
class Prediction(NamedTuple):
    logits: Tensor
    label: Tensor
    confidence: Tensor


class Classifier(nn.Module):
    """Returns a named tuple of GPU tensors, each with an entry for each row."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 4)

    def forward(self, x: Tensor) -> Prediction:
        logits = self.linear(x)
        confidence, label = logits.softmax(1).max(1)
        return Prediction(logits, label, confidence)


# %% wrong="gather/containers" about="still on the CPU" mistake="CPU output" edits="reference"
{"(logits, label,": "(logits, label.cpu(),"}


# %% wrong="gather/containers" about="still a float" mistake="gather cannot open it" edits="reference"
{"confidence)": "confidence.mean().item())"}


# %% wrong="gather/containers" about="a mean for each shard" edits="reference"
{"confidence)": "confidence.mean())"}


# %% wrong="gather/containers" about="a dict" mistake="no named fields" edits="reference"
{
    "Prediction(logits, label, confidence)": (
        "dict(logits=logits, label=label, confidence=confidence)"
    )
}


# %% right="gather/containers" about="a dict with attributes" edits="reference"
{
    "(NamedTuple):": "(dict):\n    __getattr__ = dict.get",
    "Prediction(logits, label, confidence)": (
        "Prediction(logits=logits, label=label, confidence=confidence)"
    ),
}


# %% [markdown]
# ## Shapes that depend on the data
#
# To be joined along dimension 0, outputs must agree in every other dimension. This model trims
# its shard to the longest sequence in it. **Predict:** what happens to the sorted batch above?

# %%
trim = Returns(lambda shard: shard[:, : int(shard.sum(1).max())])
with dp_lessons.expect_error(RuntimeError):
    nn.DataParallel(trim, device_ids=[0, 1])(real.cuda())

# %% [markdown]
# `pad_packed_sequence` trims in just that way. And packing has a trap of its own, since scatter
# moves every tensor to a GPU, even one that has to stay on the CPU:

# %%
with dp_lessons.expect_error(RuntimeError):
    pack_padded_sequence(real.cuda(), lengths.cuda(), batch_first=True)

# %% [markdown] task="gather/padding"
# Repair this encoder. Its output has as many time steps as `x`, with zeros past each sequence's
# end, and the GRU must never read the padding.


# %% answer="gather/padding"
class SequenceEncoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gru = nn.GRU(width, 4, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):  # x: (rows, steps, width), lengths: (rows,)
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        out, _ = self.gru(packed)
        return pad_packed_sequence(out, batch_first=True)[0]


# %% reference="gather/padding"
class SequenceEncoder(nn.Module):
    """Every replica pads to the input's length, on which they all agree."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gru = nn.GRU(width, 4, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        out, _ = self.gru(packed)
        return pad_packed_sequence(out, batch_first=True, total_length=x.size(1))[0]


# %% wrong="gather/padding" about="only the lengths" mistake="pads to the shard" edits="reference"
{", total_length=x.size(1)": ""}


# %% wrong="gather/padding" about="only the padding" mistake="lengths on the GPU" edits="reference"
{"lengths.cpu()": "lengths"}


# %% wrong="gather/padding" about="a fixed length" edits="reference"
{"x.size(1)": "7"}


# %% wrong="gather/padding" about="no packing" mistake="reads the padding" edits="reference"
{"out, _ = self.gru(packed)": "return self.gru(x)[0]"}


# %% right="gather/padding" about="padded by hand" edits="reference"
{
    "lengths.cpu()": "lengths.tolist()",
    "return pad_packed": "y = pad_packed",
    ", total_length=x.size(1))[0]": ")[0]; return F.pad(y, (0, 0, 0, x.size(1) - y.size(1)))",
}


# %% [markdown]
# ## Rows that need each other
#
# In a contrastive loss, row `i` of `a` has to pick out row `i` of `b` from among **all** the rows.
# With more GPUs each row has fewer rivals, so the loss looks better while the model learns less.

# %% [markdown] task="gather/contrastive"
# Make the loss and its gradients equal those of one GPU, with the encoder still running on all of
# them.


# %% answer="gather/contrastive"
class PairLoss(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, a, b):
        scores = self.encoder(a) @ self.encoder(b).T
        return F.cross_entropy(scores, torch.arange(len(a), device=a.device))


def contrastive_loss(encoder, a, b):
    return nn.DataParallel(PairLoss(encoder))(a, b).mean()


# %% reference="gather/contrastive" listing=true
from dp_lessons.fixes.gather import contrastive_loss


# %% wrong="gather/contrastive" about="a loss for each row" mistake="negatives from one shard" edits="starter"
{"device=a.device))": 'device=a.device), reduction="none")'}


# %% wrong="gather/contrastive" about="one side on one GPU" mistake="avoids DataParallel" edits="reference"
{"wrapped(b)": "encoder(b)"}


# %% wrong="gather/contrastive" about="one side detached" edits="reference"
{"wrapped(b).T": "wrapped(b).detach().T"}


# %% wrong="gather/contrastive" about="one GPU" mistake="avoids DataParallel" edits="reference"
{"nn.DataParallel(encoder)": "encoder"}


# %% right="gather/contrastive" about="one call for both" edits="reference"
{
    "scores = wrapped(a) @ wrapped(b).T": (
        "u, v = wrapped(torch.cat([a, b])).chunk(2); scores = u @ v.T"
    )
}


# %% [markdown]
# ## Remember
#
# Gather only **concatenates**. Return GPU tensors in plain containers, with shapes that agree.
# Return values for each row, or sums and counts, and do the dividing and the comparing **after**
# the gather.
#
# ## Sources
#
# - `gather` in `torch/nn/parallel/scatter_gather.py`.
# - Further reading: `total_length` in `help(pad_packed_sequence)`, and
#   [lesson 16](16_out_of_memory.ipynb) on memory.
#
# Next: [07 · Replica identity](07_replica_identity.ipynb)
