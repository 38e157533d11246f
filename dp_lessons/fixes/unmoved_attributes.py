"""Constants that follow their module, and a search for those that do not."""

import torch
from torch import Tensor, nn

# %% unmoved-attributes/what-moves
lands_on = {
    "a": "cuda",  # a Parameter, frozen or not
    "b": "cpu",  # requires_grad does not register anything
    "c": "cuda",  # a buffer, saved or not
    "d[0]": "cpu",  # hidden in a plain list
    "e[0]": "cuda",
}


# %% unmoved-attributes/register
class Block(nn.Module):
    """A residual block whose fixed shortcut moves, converts and replicates with it."""

    scaling: Tensor

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.linear = nn.Linear(n_in, n_out)
        self.register_buffer("scaling", torch.eye(n_in, n_out))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.scaling + 0.1 * self.linear(x).tanh()


# %% unmoved-attributes/old-checkpoints
class Encoder(nn.Module):
    """The table is a buffer, but stays out of checkpoints."""

    wave: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.register_buffer("wave", torch.arange(width).sin(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x + self.wave)


# %% unmoved-attributes/made-in-forward
class MeanSoFar(nn.Module):
    """What forward makes takes its device and dtype from the input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        steps = x.size(1)
        mask = x.new_ones(steps, steps).tril()
        counts = torch.arange(1, steps + 1, device=x.device).unsqueeze(1)
        return self.linear(mask @ x / counts)


# %% unmoved-attributes/find-strays
def find_strays(model: nn.Module) -> list[str]:
    """The dotted names of attributes that hold tensors which `model.to(...)` would leave behind.

    Looks one level into lists, tuples and dicts.
    """
    registered = {id(tensor) for tensor in [*model.parameters(), *model.buffers()]}
    strays = []
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, dict):
                value = list(value.values())
            items = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(item, Tensor) and id(item) not in registered for item in items):
                strays.append(f"{path}.{name}" if path else name)
    return strays
