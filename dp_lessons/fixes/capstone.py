"""The capstone's tagger, repaired, and a test that training matches one device."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dp_lessons.lessons.capstone import InheritedTagger

# %% capstone/triage
faulty = {
    "calibrate": True,  # gain is cut, and one number broadcasts over both sensors
    "embed": False,  # a copy on every call, but the right one
    "fade": True,  # the count is lost, so the block stays at a tenth for ever
    "block": False,  # a layer may be used twice
    "data_loss": True,  # a mean of means, over shards with different numbers of tokens
    "penalty": True,  # a replica's parameters() is empty
}


# %% capstone/repair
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


# %% capstone/match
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


# %% capstone/ddp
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


# %% capstone/write-up
# The lost step count did the most harm. Each replica counted one step and was thrown away, so the
# block stayed at a tenth of its strength in training and was switched off in evaluation, where
# the model did no better than guessing. Nothing raised, because a
# write to a replica is legal. Training a few steps on one GPU and on two, and comparing the
# states, would have caught it. Under DDP the count, the gain and the penalty mend themselves, but
# the loss still has to be weighted by each rank's tokens.
