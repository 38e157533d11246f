"""Calling code that works whether or not the model is wrapped."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


# %% wrapper-and-batch-axis/checkpoints
def load_weights(model: nn.Module, checkpoint: Mapping[str, Tensor]) -> None:
    """Load strictly, whether or not the model is wrapped and the checkpoint came from a wrapper."""
    bare = model.module if isinstance(model, nn.DataParallel) else model
    if checkpoint.keys() != bare.state_dict().keys():  # a model may itself have a child `module`
        checkpoint = {key.removeprefix("module."): value for key, value in checkpoint.items()}
    bare.load_state_dict(checkpoint)


# %% wrapper-and-batch-axis/custom-method
class CallsMethod(nn.Module):
    """Turns one of a model's methods into a `forward`."""

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, x: Tensor) -> Tensor:
        return getattr(self.model, self.name)(x)


def embed_all(wrapped: nn.DataParallel, x: Tensor) -> Tensor:
    """`embed` on the GPUs that `wrapped` uses."""
    return nn.DataParallel(CallsMethod(wrapped.module, "embed"), wrapped.device_ids)(x)


# %% wrapper-and-batch-axis/first-device
def run_on(model: nn.Module, x: Tensor, device_ids: list[int]) -> Tensor:
    """The model must live on the first GPU of the list. Scatter fetches `x` from anywhere."""
    return nn.DataParallel(model.cuda(device_ids[0]), device_ids)(x)


# %% wrapper-and-batch-axis/time-first
def speak(model: nn.Module, x: Tensor, state: Tensor, volume: Tensor) -> tuple[Tensor, Tensor]:
    """One axis serves for every input and output, so the rows go on axis 1 everywhere."""
    return nn.DataParallel(model, dim=1)(x, state, volume[None])


# %% wrapper-and-batch-axis/lists
class PicksItsRows(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, rows: Tensor, languages: list[str]) -> Tensor:
        return self.model(x, [languages[i] for i in rows.tolist()])


def translate(model: nn.Module, x: Tensor, languages: list[str]) -> Tensor:
    """Row numbers are cut along with `x`, and tell each replica its part of the list."""
    return nn.DataParallel(PicksItsRows(model))(x, torch.arange(len(x)), languages)
