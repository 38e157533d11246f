"""Modules that reach their own layers through `self`, and hooks that cope with replicas."""

import torch
from torch import Tensor, nn

# %% replica-identity/whose
reaches = {
    "self.find()": "replica",
    "self.method()": "original",  # bound in __init__
    "self.closure()": "original",  # closed over the original `self`
    "self.function(self)": "replica",  # a plain function, given the replica
    "self.listed[0]": "original",  # the list is shared as it is
}


# %% replica-identity/parameters
class PixelNet(nn.Module):
    """Reads the dtype from a named weight, which replicas do have."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 2)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.linear(pixels.to(self.linear.weight.dtype) / 255)


# %% replica-identity/bound-method
class Mixer(nn.Module):
    """Stores the method's name, and binds it at call time."""

    def __init__(self, width: int, mode: str) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.mode = mode

    def add(self, x: Tensor) -> Tensor:
        return x + self.linear(x)

    def gate(self, x: Tensor) -> Tensor:
        return x * self.linear(x).sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        return getattr(self, self.mode)(x)


# %% replica-identity/plain-list
class Stack(nn.Module):
    """A ModuleList is a submodule, so its layers are moved, trained, saved and replicated."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x


# %% replica-identity/hooks
def features_of(wrapped: nn.DataParallel, layer: nn.Module, x: Tensor) -> Tensor:
    """What `layer` outputs for the whole batch during `wrapped(x)`, in order, with gradients."""
    seen: dict[int, Tensor] = {}  # one slot for each GPU, so the threads cannot race

    def keep(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        seen[output.get_device()] = output

    with layer.register_forward_hook(keep):
        wrapped(x)
    return torch.cat([seen[gpu].to(x.device) for gpu in wrapped.device_ids if gpu in seen])
