"""Freezing parameters without hiding them from torch."""

from torch import nn


def trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The parameters that are not frozen, of any module, wrapped or not."""
    return [p for p in module.parameters() if p.requires_grad]
