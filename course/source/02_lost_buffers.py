# %% [markdown]
# # 02 · Lost buffers
#
# Someone on the PyTorch forum wrote a normalisation layer. On one GPU it was fine. Under
# `nn.DataParallel` it ran with no error, and its running statistics never changed.
#
# No exception, no warning, a falling loss: you would find out at evaluation time, or never.
#
# **You will be able to** tell which writes in `forward` last, and keep running statistics and
# counters that are right on any number of GPUs.

# %% role="setup"
import dp_lessons

# %% role="setup"
import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

dp_lessons.use_gpus(2)

# %% [markdown]
# ## The symptom
#
# The layer does batch renormalisation: it normalises with the batch's statistics, then corrects
# towards the running ones by a factor `r` and a shift `d`. You need not follow the arithmetic.
# Watch the lines that assign to `self`.

# %% role="setup" listing=true
from dp_lessons.lessons.lost_buffers import ForumRenorm

# %% [markdown]
# We feed it data with a mean of 5. **Predict:** where is `running_mean` after 40 steps on one GPU?
# And on two?


# %% role="setup"
def history(layer, device_ids, read):
    """Train for 40 steps, and note read(layer) after each."""
    torch.manual_seed(0)
    wrapped = nn.DataParallel(layer.cuda(), device_ids)
    values = []
    for _ in range(40):
        wrapped(5 + torch.randn(16, 3).cuda())
        values.append(float(read(layer)))
    return values


def compare(make, label, read):
    plt.figure(figsize=(6, 2.6))
    plt.plot(history(make(3), [0], read), label="1 GPU")
    plt.plot(history(make(3), [0, 1], read), "--", label="2 GPUs")
    plt.xlabel("training step")
    plt.ylabel(label)
    plt.legend()
    plt.show()


# %% alt="running_mean over 40 steps. On one GPU it rises towards 5, and on two it stays at 0."
compare(ForumRenorm, "running_mean[0]", lambda layer: layer.running_mean[0])

# %% [markdown]
# ## Look inside
#
# Each call builds replicas, runs them and throws them away. So a write inside `forward` lasts only
# if it lands in something that your own module holds too. Recall that replica 0's buffers are the
# very same tensor objects as yours.

# %% role="setup" listing=true
from dp_lessons.lessons.lost_buffers import Writer

# %% [markdown] task="lost-buffers/survivors"
# `Writer` is called once under DataParallel on 2 GPUs. For each line of its `forward`, say `True`
# if the original module has changed afterwards and `False` if not.

# %% answer="lost-buffers/survivors"
survives = {
    "self.a = self.a + 1": ...,
    "self.b += 1": ...,
    "self.c = self.c.lerp(...)": ...,
    "self.d.data = self.d + 1": ...,
    "self.count += 1": ...,
    "self.log.append(1)": ...,
}


# %% reference="lost-buffers/survivors"
survives = {
    "self.a = self.a + 1": False,  # a new tensor, named only on the replica
    "self.b += 1": True,  # in place, in memory that replica 0 shares
    "self.c = self.c.lerp(...)": False,  # no underscore, so a new tensor
    "self.d.data = self.d + 1": True,  # replica 0 holds the very same tensor object
    "self.count += 1": False,  # an int cannot change in place
    "self.log.append(1)": True,  # one list for all, so it grows once a replica
}


# %% wrong="lost-buffers/survivors" about="an int is like a tensor" mistake="mispredicts self.count += 1" edits="reference"
{'1": False,  # an': '1": True,  # an'}


# %% [markdown]
# Now the forum's layer. Both replicas compute new statistics. Follow what becomes of the results.

# %%
wrapped = nn.DataParallel(ForumRenorm(3).cuda(), device_ids=[0, 1])
dp_lessons.trace(wrapped, 5 + torch.randn(8, 3).cuda())

# %% [markdown]
# Replica 0's buffers *are* the original's: the same memory. But `self.running_mean = ...` does not
# write to that memory. It makes a new tensor and points the replica's name at it.
#
# ## The fix
#
# `a.lerp(b, t)` is `a + t * (b - a)`. The thread's author reported success with it, and the last
# post asks how. Nobody replied. As exercise 1 showed, `lerp` alone changes nothing. The answer is
# `a.lerp_(b, t)`: in torch, a method whose name ends in `_` works in place.

# %% [markdown] task="lost-buffers/in-place"
# Repair this smaller layer so that both running statistics move under DataParallel. Only replica 0
# can reach the original, so it is fine that they follow the first shard.
#
# Keep the rest as it is: the same outputs and gradients, no update in eval mode, and no gradient
# history in the buffers.


# %% answer="lost-buffers/in-place"
class RunningNorm(nn.Module):
    def __init__(self, features, momentum=0.1):
        super().__init__()
        self.momentum = momentum
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_std", torch.ones(features))

    def forward(self, x):
        if not self.training:
            return (x - self.running_mean) / self.running_std
        mean, std = x.mean(0), (x.var(0, correction=0) + 1e-5).sqrt()
        self.running_mean = self.running_mean + self.momentum * (mean.detach() - self.running_mean)
        self.running_std = self.running_std + self.momentum * (std.detach() - self.running_std)
        return (x - mean) / std


# %% reference="lost-buffers/in-place"
class RunningNorm(nn.Module):
    """Normalises (rows, features). Under DataParallel it tracks the first shard."""

    running_mean: Tensor
    running_std: Tensor

    def __init__(self, features: int, momentum: float = 0.1) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_std", torch.ones(features))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return (x - self.running_mean) / self.running_std
        mean, std = x.mean(0), (x.var(0, correction=0) + 1e-5).sqrt()
        self.running_mean.lerp_(mean.detach(), self.momentum)
        self.running_std.lerp_(std.detach(), self.momentum)
        return (x - mean) / std


# %% wrong="lost-buffers/in-place" about="lerp" mistake="update is lost" edits="reference"
{
    "self.running_mean.lerp_(mean.detach(), self.momentum)": (
        "self.running_mean = self.running_mean.lerp(mean.detach(), self.momentum)"
    ),
    "self.running_std.lerp_(std.detach(), self.momentum)": (
        "self.running_std = self.running_std.lerp(std.detach(), self.momentum)"
    ),
}


# %% wrong="lost-buffers/in-place" about="lerp unused" mistake="update is lost" edits="reference"
{
    "self.running_mean.lerp_(mean.detach(), self.momentum)": (
        "self.running_mean.lerp(mean.detach(), self.momentum)"
    ),
    "self.running_std.lerp_(std.detach(), self.momentum)": (
        "self.running_std.lerp(std.detach(), self.momentum)"
    ),
}


# %% wrong="lost-buffers/in-place" about="undetached" mistake="update is not detached" edits="reference"
{".detach()": ""}


# %% wrong="lost-buffers/in-place" about="only the mean" mistake="update is lost" edits="reference"
{"self.running_std.lerp_(std.detach(), self.momentum)": "pass"}


# %% wrong="lost-buffers/in-place" about="fixed momentum" edits="reference"
{", self.momentum)": ", 0.1)"}


# %% wrong="lost-buffers/in-place" about="updates in eval" mistake="updates in eval mode" edits="reference"
{"training:\n": "training:\n            self.running_mean.lerp_(x.mean(0), 0.1)\n"}


# %% right="lost-buffers/in-place" about="+=" edits="reference"
{
    "self.running_mean.lerp_(mean.detach(), self.momentum)": (
        "self.running_mean += self.momentum * (mean.detach() - self.running_mean)"
    ),
    "self.running_std.lerp_(std.detach(), self.momentum)": (
        "self.running_std += self.momentum * (std.detach() - self.running_std)"
    ),
}


# %% right="lost-buffers/in-place" about="copy_" edits="reference"
{
    "self.running_mean.lerp_(mean.detach(), self.momentum)": (
        "self.running_mean.copy_(self.running_mean.lerp(mean.detach(), self.momentum))"
    ),
    "self.running_std.lerp_(std.detach(), self.momentum)": (
        "self.running_std.copy_(self.running_std.lerp(std.detach(), self.momentum))"
    ),
}


# %% right="lost-buffers/in-place" about=".data =" edits="reference"
{
    "self.running_mean.lerp_(mean.detach(), self.momentum)": (
        "self.running_mean.data = self.running_mean.lerp(mean.detach(), self.momentum)"
    ),
    "self.running_std.lerp_(std.detach(), self.momentum)": (
        "self.running_std.data = self.running_std.lerp(std.detach(), self.momentum)"
    ),
}


# %% [markdown]
# ## Was that all?
#
# The thread stops there, but the picture had four red rows. `r_max` and `d_max` are plain floats,
# and nobody noticed them. **Predict:** what does the layer do if they never move?

# %%
dp_lessons.diagnose(ForumRenorm(3), (5 + torch.randn(8, 3),))

# %% alt="r_max over 40 steps. On one GPU it rises, and on two it stays at 1."
compare(ForumRenorm, "r_max", lambda layer: layer.r_max)

# %% [markdown]
# With `r_max` stuck at 1 and `d_max` at 0, the correction is always `r = 1, d = 0`. Even with its
# buffers mended, the layer is plain batch normalisation under another name.

# %% [markdown] task="lost-buffers/schedule"
# Repair the whole layer.
#
# - The running statistics move, as in exercise 2.
# - Each training step uses the limits as they stand and then raises `r_max` and `d_max` by `rate`,
#   up to 3 and 5. That is `rate` for each **step**, not for each row as the forum had it, so that
#   the schedule is the same on any number of GPUs.
# - `float(layer.r_max)` and `float(layer.d_max)` give the current limits, also in a new layer that
#   has loaded this one's `state_dict()`.
# - Eval mode changes nothing.

# %% answer="lost-buffers/schedule" listing=true
from dp_lessons.lessons.lost_buffers import ForumRenorm as BatchRenorm


# %% reference="lost-buffers/schedule" listing=true
from dp_lessons.fixes.lost_buffers import BatchRenorm


# %% wrong="lost-buffers/schedule" about="per row" mistake="advances by shard size" edits="reference"
{"add_(self.rate)": "add_(self.rate * len(x))"}


# %% wrong="lost-buffers/schedule" about="floats per step" mistake="update is lost" edits="starter"
{" * len(x)": ""}


# %% wrong="lost-buffers/schedule" about="no ceiling" edits="reference"
{".clamp_(max=5.0)": ""}


# %% wrong="lost-buffers/schedule" about="not saved" mistake="schedule is not saved" edits="reference"
{".0))": ".0), persistent=False)"}


# %% wrong="lost-buffers/schedule" about="advances in eval" mistake="updates in eval mode" edits="reference"
{"else:\n": "else:\n            self.d_max.add_(self.rate)\n"}


# %% right="lost-buffers/schedule" about="properties of a step counter" edits="reference"
{
    'self.register_buffer("r_max", torch.tensor(1.0))': "",
    '"d_max", torch.tensor(0.0)': '"steps", torch.tensor(0)',
    "self.r_max.add_(self.rate).clamp_(max=3.0)": "self.steps += 1",
    "self.d_max.add_(self.rate).clamp_(max=5.0)": "",
    "    r_max: Tensor": "    r_max = property(lambda s: min(1 + s.rate * int(s.steps), 3))",
    "    d_max: Tensor": "    d_max = property(lambda s: min(s.rate * int(s.steps), 5))",
}


# %% [markdown]
# ## Whose statistics?
#
# Torch's own BatchNorm updates in place. **Predict:** the first half of this batch is all 0 and the
# second half all 10. With `momentum=1`, the running mean becomes the batch's mean. Is it 5?

# %%
norm = nn.BatchNorm1d(1, momentum=1.0).cuda()
x = torch.tensor([0.0, 0, 0, 0, 10, 10, 10, 10]).view(8, 1).cuda()
nn.DataParallel(norm, device_ids=[0, 1])(x)
norm.running_mean

# %% [markdown]
# Replica 1 updated a copy. With shuffled data that costs only some noise; with batches sorted by
# length or class it is a bias. The one way out of a replica that works for *all* of them is the
# return value.

# %% [markdown] task="lost-buffers/whole-batch"
# This layer returns a summary of its shard, and the training loop hands the gathered summaries
# back:
#
# ```python
# y, summary = wrapped(x)
# layer.update(summary)
# ```
#
# Make the running statistics equal those that one GPU would have (the `1e-5` included), even when
# the shards differ in size and in mean. Leave `y` as it is. `update` must change nothing in eval
# mode and leave no gradient history in the buffers.
#
# The summary can be any tuple of **tensors on the replica's GPU**, which gather joins along
# dimension 0. It must not grow with the number of rows.


# %% answer="lost-buffers/whole-batch"
class WholeBatchNorm(nn.Module):
    def __init__(self, features, momentum=0.1):
        super().__init__()
        self.momentum = momentum
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_std", torch.ones(features))

    def forward(self, x):
        mean, std = x.mean(0), (x.var(0, correction=0) + 1e-5).sqrt()
        summary = (mean[None], std[None])  # gathered into two tensors of (replicas, features)
        if self.training:
            return (x - mean) / std, summary
        return (x - self.running_mean) / self.running_std, summary

    def update(self, summary):
        means, stds = summary
        if self.training:
            self.running_mean.lerp_(means.detach().mean(0), self.momentum)
            self.running_std.lerp_(stds.detach().mean(0), self.momentum)


# %% reference="lost-buffers/whole-batch" listing=true
from dp_lessons.fixes.lost_buffers import WholeBatchNorm


# %% wrong="lost-buffers/whole-batch" about="averaged variances" mistake="averages the shards' spreads" edits="reference"
{" + (means - mean).square()": ""}


# %% wrong="lost-buffers/whole-batch" about="averaged standard deviations" mistake="averages the shards' spreads" edits="reference"
{"(var + 1e-5).sqrt(), self.m": "share @ (variances + 1e-5).sqrt(), self.m"}


# %% wrong="lost-buffers/whole-batch" about="a plain count" mistake="summary cannot be gathered" edits="reference"
{"x.new_tensor([len(x)])": "len(x)"}


# %% wrong="lost-buffers/whole-batch" about="no epsilon" edits="reference"
{"(var + 1e-5).sqrt(), self.m": "var.sqrt(), self.m"}


# %% wrong="lost-buffers/whole-batch" about="unweighted" mistake="unweighted mean of shards" edits="reference"
{"[len(x)]": "[1]"}


# %% wrong="lost-buffers/whole-batch" about="undetached" mistake="update is not detached" edits="reference"
{"    @torch.no_grad()\n": ""}


# %% wrong="lost-buffers/whole-batch" about="updates in eval" mistake="updates in eval mode" edits="reference"
{"if not self.training:": "if False:"}


# %% wrong="lost-buffers/whole-batch" about="every row" mistake="gathers rows" edits="reference"
{"(x.new_tensor([len(x)]), mean[None], var[None])": "(x.new_ones(len(x)), x, 0 * x)"}


# %% right="lost-buffers/whole-batch" about="sums of powers" edits="reference"
{
    "mean[None], var[None])": "x.sum(0)[None], x.square().sum(0)[None])",
    "share @ means": "means.sum(0) / counts.sum()",
    "share @ (variances + (means - mean).square())": "variances.sum(0) / counts.sum() - mean**2",
}


# %% [markdown]
# ## Remember
#
# Inside `forward`, `self` is a throwaway. Assigning to it is lost, for tensors and plain numbers
# alike. Writing **in place** to a buffer lasts, from replica 0 only. Whatever needs the whole batch
# has to be **returned** and combined outside.
#
# ## Sources
#
# - The PyTorch forum's thread "Module Buffers not updating in DataParrallel" (its spelling).
# - The warning on updates in `forward` in `help(nn.DataParallel)`.
# - Further reading: `help(nn.SyncBatchNorm)`.
#
# Next: [03 · KeyError on replicate](03_keyerror_on_replicate.ipynb)
