"""The capstone's data and model: tagging each moment of a two-sensor recording."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GAIN = (4.0, 0.5)  # multiply by this to bring the two sensors to the same scale


def recordings(rows: int, seed: int, steps: int = 48) -> tuple[Tensor, Tensor, Tensor]:
    """A batch, longest first: signals (rows, steps, 2), labels (rows, steps) and gain (2,).

    A machine is idle (0), turning slowly (1) or turning fast (2). The label -100 is padding.
    """
    rng = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (rows, steps // 12), generator=rng).repeat_interleave(12, 1)
    phase = torch.tensor([0.0, 0.5, 1.4])[labels].cumsum(1) + 6 * torch.rand(rows, 1, generator=rng)
    x = torch.stack([phase.sin(), phase.cos()], 2) * (labels > 0)[..., None]
    gain = torch.tensor(GAIN)
    x = (x + 0.25 * torch.randn(x.shape, generator=rng)) / gain
    padding = torch.arange(steps) >= torch.linspace(steps, steps // 4, rows)[:, None]
    return x.masked_fill(padding[..., None], 0), labels.masked_fill(padding, -100), gain


class InheritedTagger(nn.Module):
    """A convolutional tagger whose residual block is faded in over the first steps."""

    def __init__(self, width: int = 16, warm_up: int = 10) -> None:
        super().__init__()
        self.stem = nn.Linear(2, width)
        self.conv = nn.Conv1d(width, width, 5, padding=2)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 3)
        self.positions = 0.1 * (torch.arange(64.0)[:, None] / torch.arange(1, width + 1)).sin()
        self.warm_up = warm_up
        self.steps = 0

    def calibrate(self, x: Tensor, gain: Tensor) -> Tensor:
        return x * gain

    def embed(self, x: Tensor) -> Tensor:
        return self.stem(x) + self.positions[: x.size(1)].to(x.device)

    def fade(self) -> float:
        if self.training:
            self.steps += 1
        return min(self.steps / self.warm_up, 1.0)

    def block(self, h: Tensor) -> Tensor:
        h = h.transpose(1, 2)
        return self.conv(F.gelu(self.conv(h))).transpose(1, 2)

    def logits(self, x: Tensor, gain: Tensor) -> Tensor:
        h = self.embed(self.calibrate(x, gain))
        return self.head(self.norm(h + self.fade() * self.block(h)))

    def data_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def penalty(self) -> Tensor | float:
        return 1e-3 * sum(p.square().sum() for p in self.parameters())

    def forward(self, x: Tensor, labels: Tensor, gain: Tensor) -> Tensor:
        return (self.data_loss(self.logits(x, gain), labels) + self.penalty())[None]

    def loss(self, run: Any, x: Tensor, labels: Tensor, gain: Tensor) -> Tensor:
        """The training loop calls this. `run` is this model, or a wrapper around it."""
        return run(x, labels, gain).mean()
