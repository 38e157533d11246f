"""Normalisation layers whose state survives DataParallel."""

import torch
from torch import Tensor, nn


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe, 2017) for inputs of shape (rows, features, ...).

    Each training step raises `r_max` and `d_max` by `rate`, up to 3 and 5, on any number of GPUs.
    As with torch's BatchNorm under DataParallel, each replica normalises its own shard, and the
    running statistics follow the first shard.
    """

    running_mean: Tensor
    running_std: Tensor
    r_max: Tensor
    d_max: Tensor

    def __init__(self, features: int, momentum: float = 0.1, rate: float = 0.01) -> None:
        super().__init__()
        self.momentum, self.rate = momentum, rate
        self.weight = nn.Parameter(torch.ones(features))
        self.bias = nn.Parameter(torch.zeros(features))
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_std", torch.ones(features))
        self.register_buffer("r_max", torch.tensor(1.0))
        self.register_buffer("d_max", torch.tensor(0.0))

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1)
        if self.training:
            # Statistics are kept in the buffers' dtype, whatever autocast made of x.
            rows = x.flatten(0, -2).to(self.running_mean.dtype)
            mean, std = rows.mean(0), (rows.var(0, correction=0) + 1e-5).sqrt()
            with torch.no_grad():
                r = (std / self.running_std).clamp(1 / self.r_max, self.r_max)
                d = ((mean - self.running_mean) / self.running_std).clamp(-self.d_max, self.d_max)
                self.running_mean.lerp_(mean, self.momentum)
                self.running_std.lerp_(std, self.momentum)
                self.r_max.add_(self.rate).clamp_(max=3.0)
                self.d_max.add_(self.rate).clamp_(max=5.0)
            x = (x - mean) / std * r + d
        else:
            x = (x - self.running_mean) / self.running_std
        return (x * self.weight + self.bias).movedim(-1, 1)


class WholeBatchNorm(nn.Module):
    """Tracks the whole batch: call `y, summary = wrapped(x)` and then `layer.update(summary)`."""

    running_mean: Tensor
    running_std: Tensor

    def __init__(self, features: int, momentum: float = 0.1) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_std", torch.ones(features))

    def forward(self, x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        mean, var = x.mean(0), x.var(0, correction=0)
        summary = (x.new_tensor([len(x)]), mean[None], var[None])  # one row a replica
        if self.training:
            return (x - mean) / (var + 1e-5).sqrt(), summary
        return (x - self.running_mean) / self.running_std, summary

    @torch.no_grad()
    def update(self, summary: tuple[Tensor, ...]) -> None:
        if not self.training:
            return
        counts, means, variances = summary
        share = counts / counts.sum()
        mean = share @ means
        var = share @ (variances + (means - mean).square())  # within shards plus between them
        self.running_mean.lerp_(mean, self.momentum)
        self.running_std.lerp_((var + 1e-5).sqrt(), self.momentum)
