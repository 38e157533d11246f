"""The five forum failures, each with the arguments that show it."""

import torch
import torch.nn.functional as F
from torch import nn


class Widen(nn.Module):
    def __init__(self, narrow, wide):
        super().__init__()
        self.linear = nn.Linear(narrow, wide)
        self.scaling = torch.eye(narrow, wide)

    def forward(self, x):
        return x @ self.scaling + 0.1 * self.linear(x).tanh()


class BatchRenorm(nn.Module):
    def __init__(self, channels=3):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1, channels, 1, 1))
        self.register_buffer("running_mean", torch.zeros(1, channels, 1, 1))
        self.register_buffer("running_std", torch.ones(1, channels, 1, 1))
        self.r_max, self.d_max = 1.0, 0.0

    def forward(self, x):
        if not self.training:
            return self.gain * (x - self.running_mean) / self.running_std
        mean, std = x.mean((0, 2, 3), keepdim=True), x.std((0, 2, 3), keepdim=True)
        r = (std.detach() / self.running_std).clamp(1 / self.r_max, self.r_max)
        d = ((mean.detach() - self.running_mean) / self.running_std).clamp(-self.d_max, self.d_max)
        self.update(mean.detach(), std.detach(), len(x))
        return self.gain * ((x - mean) / std * r + d)

    def update(self, mean, std, rows):
        self.running_mean = self.running_mean.lerp(mean, 0.1)
        self.running_std = self.running_std.lerp(std, 0.1)
        self.r_max += 0.0001 * rows
        self.d_max += 0.0001 * rows


class OnlyTrainable(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Sequential(nn.Linear(3, 2).requires_grad_(False), nn.Linear(2, 2))

    def parameters(self, recurse=True):
        return (weight for weight in self.stack.parameters() if weight.requires_grad)

    def forward(self, x):
        return self.stack(x)


class GivenWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 4)

    def forward(self, x, weights):
        return F.linear(x, *weights)


class FastLinear(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.weight.fast = self.weight * 0.5
        self.bias.fast = self.bias * 0.5

    def forward(self, x):
        return F.linear(x, self.weight.fast, self.bias.fast)


def unmoved_attributes():
    return nn.Sequential(Widen(3, 4), Widen(4, 5)), (torch.randn(8, 3),)


def lost_buffers():
    return BatchRenorm(), (torch.randn(8, 3, 4, 4) + 2,)


def keyerror_on_replicate():
    return OnlyTrainable(), (torch.randn(8, 3),)


def split_args():
    return GivenWeights(), (torch.randn(10, 3), [torch.randn(4, 3), torch.randn(4)])


def tensor_vs_parameter():
    return FastLinear(), (torch.randn(8, 3),)


FORUM = [unmoved_attributes, lost_buffers, keyerror_on_replicate, split_args, tensor_vs_parameter]
