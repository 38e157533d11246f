"""Losses and outputs that mean the same after gather as on one device."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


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


def contrastive_loss(encoder: nn.Module, a: Tensor, b: Tensor) -> Tensor:
    """Encodes in parallel, and compares after the gather, where all the rows are together."""
    wrapped = nn.DataParallel(encoder)
    scores = wrapped(a) @ wrapped(b).T
    return F.cross_entropy(scores, torch.arange(len(a), device=scores.device))
