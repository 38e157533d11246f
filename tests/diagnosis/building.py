"""Short ways to write the small modules of these tests."""

import torch
from torch import nn


class Net(nn.Module):
    """A linear layer `fc` from 3 to 3 features, the given attributes, and the given forward."""

    def __init__(self, run, buffers=None, **attributes):
        super().__init__()
        self.fc = nn.Linear(3, 3)
        self.run = run
        for name, value in (buffers or {}).items():
            self.register_buffer(name, value)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *more, **options):
        return self.run(self, x, *more, **options)


def rows(count=8, *shape):
    return torch.randn(count, *(shape or (3,)))


def faults(diagnosis):
    return {(found.kind, found.path) for found in diagnosis.findings if found.severity != "note"}


def notes(diagnosis):
    return {found.kind for found in diagnosis.findings if found.severity == "note"}
