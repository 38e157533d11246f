# %% [markdown]
# # 10 · Capstone
#
# A message from a colleague, who is now on holiday:
#
# > The tagger was great on my workstation. On the two-GPU server it trains without any errors, but
# > it is much worse. Probably the learning rate? Could you take a look?
#
# It is not the learning rate. This time nobody tells you what the bugs are, or how many.
#
# **You will be able to** find several silent faults in one model, and prove that your repair trains
# as one GPU does.

# %% role="setup"
import dp_lessons

# %% role="setup"
import copy
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dp_lessons.lessons.capstone import recordings

dp_lessons.use_gpus(2)

# %% [markdown]
# ## The job
#
# Two sensors listen to a machine, and the model says at each moment whether it is idle, turning
# slowly or turning fast. The sensors are on different scales, so each batch comes with a `gain` for
# each sensor. A batch is sorted by length and padded, with `-100` as the padding's label.

# %% alt="One recording: two sensors' signals, in four stretches that are labelled idle, slow or fast."
x, labels, gain = recordings(8, seed=3)
print(f"x {tuple(x.shape)}, labels {tuple(labels.shape)}, gain {gain.tolist()}")

plt.figure(figsize=(7, 2.4))
plt.plot(x[0, :, 0], label="sensor 0")
plt.plot(x[0, :, 1], "--", label="sensor 1")
for start in range(0, 48, 12):
    plt.axvline(start - 0.5, color="lightgrey")
    plt.text(start + 5.5, 3.1, ["idle", "slow", "fast"][labels[0, start]], ha="center")
plt.ylim(-3.2, 3.9)
plt.xlabel("time step")
plt.legend(loc="center left", bbox_to_anchor=(1, 0.5))
plt.show()

# %% role="setup" listing=true
from dp_lessons.lessons.capstone import InheritedTagger

# %% [markdown]
# ## The symptom


# %% role="setup"
def learning_curve(make, device_ids):
    """Accuracy on held-out recordings, every 2 training steps."""
    torch.manual_seed(0)
    model = make().cuda()
    run = nn.DataParallel(model, device_ids)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    x, labels, gain = (part.cuda() for part in recordings(64, seed=1000))
    curve = {}
    for step in range(41):
        if step % 2 == 0:
            with torch.no_grad():
                guesses = model.eval().logits(x, gain).argmax(2)
            curve[step] = ((guesses == labels).sum() / (labels != -100).sum()).item()
        optimizer.zero_grad()
        model.train().loss(run, *(part.cuda() for part in recordings(16, seed=step))).backward()
        optimizer.step()
    return curve


def plot_curves(curves):
    styles = [
        {"color": "silver", "linewidth": 6},
        {"color": "C3", "linestyle": "--"},
        {"color": "C0"},
    ]
    plt.figure(figsize=(7, 3))
    for (label, curve), style in zip(curves.items(), styles, strict=False):
        plt.plot(list(curve), list(curve.values()), label=label, **style)
    plt.xlabel("training step")
    plt.ylabel("held-out accuracy")
    plt.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    plt.show()


# %% alt="Held-out accuracy over 40 steps. On one GPU it rises close to 1, and on two it stays near a third."
curves = {
    "1 GPU": learning_curve(InheritedTagger, [0]),
    "2 GPUs, as inherited": learning_curve(InheritedTagger, [0, 1]),
}
plot_curves(curves)

# %% [markdown]
# ## Triage
#
# Read the model first, and decide for yourself. The tools can wait until you have an answer.

# %% [markdown] task="capstone/triage"
# For each method, say `True` if it makes training on 2 GPUs differ from training on one, and
# `False` if it is innocent. You will learn only how many you have wrong.

# %% answer="capstone/triage"
faulty = {
    "calibrate": ...,
    "embed": ...,
    "fade": ...,
    "block": ...,
    "data_loss": ...,
    "penalty": ...,
}


# %% reference="capstone/triage"
faulty = {
    "calibrate": True,  # gain is cut, and one number broadcasts over both sensors
    "embed": False,  # a copy on every call, but the right one
    "fade": True,  # the count is lost, so the block stays at a tenth for ever
    "block": False,  # a layer may be used twice
    "data_loss": True,  # a mean of means, over shards with different numbers of tokens
    "penalty": True,  # a replica's parameters() is empty
}


# %% wrong="capstone/triage" about="ugly is wrong" edits="reference"
{'"embed": False': '"embed": True'}


# %% [markdown]
# Now get a second opinion, in a cell of your own:
#
# ```python
# dp_lessons.diagnose(InheritedTagger(), (x, labels, gain))
# ```
#
# One fault can hide another, so ask again as you repair.

# %% [markdown] task="capstone/repair"
# Override whatever you need, so that `model.loss(wrapped, x, labels, gain)` gives, step after step
# and on any number of GPUs and rows, the loss and the gradients that `InheritedTagger` gives on one
# device. The layers must run in the replicas.
#
# Keep the constructor's arguments and the parameters' names. Only training steps advance the fade:
# in eval mode, neither `logits` nor `loss` may. `model.logits(x, gain)` must match in eval mode
# too. What `forward` takes and returns is up to you. It must all hold after `.double()` too.


# %% answer="capstone/repair"
class Tagger(InheritedTagger):
    def forward(self, x, labels, gain):
        return (self.data_loss(self.logits(x, gain), labels) + self.penalty())[None]

    def loss(self, run, x, labels, gain):
        return run(x, labels, gain).mean()


# %% reference="capstone/repair"
class Tagger(InheritedTagger):
    """Replicas do only what treats each row alone. The rest happens once, in `loss`."""

    def fade(self) -> float:
        return min(self.steps / self.warm_up, 1.0)

    def forward(self, x: Tensor, labels: Tensor, gain: Tensor) -> Tensor:
        logits = self.logits(x, gain)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")[None]

    def loss(self, run: Any, x: Tensor, labels: Tensor, gain: Tensor) -> Tensor:
        if self.training:
            self.steps += 1
        gains = gain.expand(len(x), 1, -1)  # one for each row, so it is cut just as x is
        return run(x, labels, gains).sum() / (labels != -100).sum() + self.penalty()


# %% wrong="capstone/repair" about="penalty left inside" mistake="penalty is zero" edits="reference"
{" + self.penalty()": "", '"sum")[None]': '"sum")[None] + self.penalty()'}


# %% wrong="capstone/repair" about="counts in eval" mistake="wrong state" edits="reference"
{"if self.training:": "if True:"}


# %% wrong="capstone/repair" about="gain left alone" mistake="gain is cut" edits="reference"
{"gain.expand(len(x), 1, -1)": "gain"}


# %% wrong="capstone/repair" about="mean of means" mistake="mean of means" edits="reference"
{', reduction="sum"': "", ".sum() / (labels != -100).sum()": ".mean()"}


# %% wrong="capstone/repair" about="count left inside" mistake="wrong state" edits="reference"
{"def fade": "def unused", "self.steps += 1": "pass"}


# %% wrong="capstone/repair" about="one GPU" mistake="avoids DataParallel" edits="reference"
{"run(x, labels": "self(x, labels"}


# %% right="capstone/repair" about="a buffer, a closure and the loss outside"
class Tagger(InheritedTagger):
    def __init__(self, width=16, warm_up=10):
        super().__init__(width, warm_up)
        del self.steps
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x, gain):
        return self.logits(x, gain().to(x.device))

    def loss(self, run, x, labels, gain):
        return self.data_loss(run(x, lambda: gain), labels) + self.penalty()


# %% [markdown]
# When your repair is right, its curve lies on top of the grey one. A curve that is close proves
# nothing, though: some of the faults hardly move it.

# %% alt="The same two curves, and that of the learner's own Tagger."
plot_curves({**curves, "2 GPUs, your Tagger": learning_curve(Tagger, [0, 1])})

# %% [markdown]
# ## Never again
#
# Curves are slow, and a small bug hides in them. A few steps and a subtraction make a test that you
# can put in any project's CI, on simulated GPUs.

# %% [markdown] task="capstone/match"
# `model` is on GPU 0 and has a `loss(run, *batch)` method, like the tagger; the batches are on GPU
# 0 too. Train one copy of it on one GPU and another under DataParallel on all GPUs, with one step
# of plain SGD at `lr=0.1` for each batch. Return the largest absolute difference between the two
# `state_dict()`s. Leave `model` as it was.


# %% answer="capstone/match"
def training_gap(model, batches):
    raise NotImplementedError


# %% reference="capstone/match"
def training_gap(model: Any, batches: Sequence[Sequence[Tensor]]) -> float:
    """How far training under DataParallel ends from training on one GPU. `model` is not changed.

    The model needs a method `loss(run, *batch)`, and no dropout.
    """
    states = []
    for parallel in (False, True):
        twin = copy.deepcopy(model)
        run = nn.DataParallel(twin) if parallel else twin
        optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
        for batch in batches:
            optimizer.zero_grad()
            twin.loss(run, *batch).backward()
            optimizer.step()
        states.append(twin.state_dict())
    one, many = states
    return max((one[key] - many[key]).abs().max().item() for key in one)


# %% wrong="capstone/match" about="parameters only" mistake="parameters only" edits="reference"
{"twin.state_dict()": "dict(twin.named_parameters())"}


# %% wrong="capstone/match" about="signed" edits="reference"
{".abs()": ""}


# %% wrong="capstone/match" about="no copies" mistake="trains the model" edits="reference"
{"copy.deepcopy(model)": "model"}


# %% wrong="capstone/match" about="always zero" mistake="avoids DataParallel"
training_gap = lambda model, batches: 0.0


# %% right="capstone/match" about="side by side"
def training_gap(model, batches):
    a, b = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = torch.optim.SGD([*a.parameters(), *b.parameters()], lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        (a.loss(a, *batch) + b.loss(nn.DataParallel(b), *batch)).backward()
        optimizer.step()
    pairs = zip(a.state_dict().values(), b.state_dict().values())
    return torch.cat([(u - v).flatten() for u, v in pairs]).abs().max()


# %%
batches = [[part.cuda() for part in recordings(16, seed)] for seed in range(5)]
try:
    for make in (InheritedTagger, Tagger):
        print(f"{make.__name__:16} {training_gap(make().cuda(), batches):.1e}")
except NotImplementedError:
    print("Finish training_gap, then run this cell again.")

# %% [markdown]
# ## And onwards
#
# **Predict:** had your colleague used DDP, how many of the faults would there have been?
#
# One. Under DDP nothing is scattered and there are no replicas. But DDP averages the ranks'
# gradients with **equal weights**, and the ranks hold different numbers of real tokens. If this
# rank has `mine` of the batch's `total` tokens, its mean loss should count for `mine / total`, and
# DDP gives it `1 / ranks`. So multiply it by
#
# ```
# ranks * mine / total
# ```
#
# These factors average to 1, so a term that is the same on every rank keeps its size.

# %% [markdown] task="capstone/ddp"
# `model` is an **unrepaired** `InheritedTagger`. `train_rank` runs in every rank, with its GPU
# chosen and the process group joined. Every rank is given the same model and the same whole
# batches, on the CPU.
#
# Train the model in place under DDP, each rank on its equal share of the rows, so that it ends with
# the weights that this one-GPU loop gives.


# %% answer="capstone/ddp"
def train_rank(model, batches):
    model.cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, labels, gain in batches:
        optimizer.zero_grad()
        model.loss(model, x.cuda(), labels.cuda(), gain.cuda()).backward()
        optimizer.step()


# %% reference="capstone/ddp"
def train_rank(model: Any, batches: Sequence[Sequence[Tensor]]) -> None:
    """Weights each rank's loss by its tokens. The weights average to 1, so the penalty is kept."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    wrapped = DistributedDataParallel(model.cuda(), device_ids=[torch.cuda.current_device()])
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    for x, labels, gain in batches:
        mine = labels.chunk(ranks)[rank]
        weight = ranks * (mine != -100).sum() / (labels != -100).sum()
        optimizer.zero_grad()
        loss = model.loss(wrapped, x.chunk(ranks)[rank].cuda(), mine.cuda(), gain.cuda())
        (weight * loss).backward()
        optimizer.step()


# %% wrong="capstone/ddp" about="equal weights" mistake="ranks weighted wrongly" edits="reference"
{"ranks * (mine != -100).sum() / (labels != -100).sum()": "1"}


# %% wrong="capstone/ddp" about="averaged twice" mistake="ranks weighted wrongly" edits="reference"
{"ranks * (mine": "(mine"}


# %% right="capstone/ddp" about="counts by all_reduce" edits="reference"
{
    "weight = ranks * (mine != -100).sum() / (labels != -100).sum()": (
        "count = (mine >= 0).sum().cuda(); total = count.clone(); "
        "dist.all_reduce(total); weight = count * ranks / total"
    )
}


# %% [markdown] task="capstone/write-up"
# Reply in about 100 words. Which fault did the most harm (to find out, put them back one at a time
# and call `learning_curve`), and why did nothing raise? What test would have caught it? What would
# still need care under DDP? Your instructor marks this one: double-click the cell below to write.

# %% [markdown] answer="capstone/write-up"
# *Your reply here.*


# %% [markdown] reference="capstone/write-up"
# The lost step count did the most harm. Each replica counted one step and was thrown away, so the
# block stayed at a tenth of its strength in training and was switched off in evaluation, where
# the model did no better than guessing. Nothing raised, because a
# write to a replica is legal. Training a few steps on one GPU and on two, and comparing the
# states, would have caught it. Under DDP the count, the gain and the penalty mend themselves, but
# the loss still has to be weighted by each rank's tokens.


# %% [markdown]
# ## Remember
#
# A model that runs is not a model that works. Before you trust several GPUs, **train a few steps
# both ways and compare**. When they differ, go through the four steps: what was cut, what was
# copied, what was written, and what was joined.
#
# For your own models, from a terminal:
#
# ```
# dp-lessons diagnose my_model.py:build    # build() returns (module, args, kwargs)
# dp-lessons run --gpus 4 train.py
# ```
#
# ## Sources
#
# - Lessons [02](02_lost_buffers.ipynb), [04](04_split_args.ipynb), [06](06_gather.ipynb) and
#   [07](07_replica_identity.ipynb), and their sources.
# - Further reading: [lesson 14](14_the_wrong_average.ipynb), on weighting tokens.
#
# Next: [11 · Write DDP yourself](11_write_ddp.ipynb)
