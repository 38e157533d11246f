"""Ways to notice that ranks have drifted apart, and to keep them together."""

import torch.distributed as dist
from torch import nn


def assert_in_sync(model: nn.Module) -> None:
    """Raises on every rank unless all hold exactly the same parameters. Every rank must call it."""
    differing = []
    for name, parameter in model.named_parameters():
        first = parameter.detach().clone()
        dist.broadcast(first, src=0)
        differs = (first != parameter).any().int()
        dist.all_reduce(differs)
        if differs:
            differing.append(name)
    if differing:
        raise AssertionError(f"The ranks differ in {', '.join(differing)}")
