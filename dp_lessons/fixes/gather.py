"""Losses and outputs that mean the same after gather as on one device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

# %% gather/outputs
gathered = {
    "x.sum()": (2,),  # one entry a replica
    "x.sum(0)": (6,),  # two vectors of 3, end to end
    "x @ x.T": (6, 3),  # each shard against itself only
    "x.sum().item()": "raises",
    "x.cpu()": "raises",
    "a dataclass holding x": "raises",
}


# %% gather/mean-loss
class TokenLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        logits = self.model(x)
        return F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="sum")[None]


def mean_loss(model: nn.Module, x: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy per real token. Replicas return sums, and the one division is done here."""
    return nn.DataParallel(TokenLoss(model))(x, target).sum() / (target != -100).sum()


# %% gather/containers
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


# %% gather/padding
class SequenceEncoder(nn.Module):
    """Every replica pads to the input's length, on which they all agree."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gru = nn.GRU(width, 4, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        out, _ = self.gru(packed)
        return pad_packed_sequence(out, batch_first=True, total_length=x.size(1))[0]


# %% gather/contrastive
def contrastive_loss(encoder: nn.Module, a: Tensor, b: Tensor) -> Tensor:
    """Encodes in parallel, and compares after the gather, where all the rows are together."""
    wrapped = nn.DataParallel(encoder)
    scores = wrapped(a) @ wrapped(b).T
    return F.cross_entropy(scores, torch.arange(len(a), device=scores.device))
