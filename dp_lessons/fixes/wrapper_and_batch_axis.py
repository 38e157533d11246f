"""Calling code that works whether or not the model is wrapped."""

from collections.abc import Mapping

from torch import Tensor, nn


def load_weights(model: nn.Module, checkpoint: Mapping[str, Tensor]) -> None:
    """Load strictly, whether or not the model is wrapped and the checkpoint came from a wrapper."""
    bare = model.module if isinstance(model, nn.DataParallel) else model
    if checkpoint.keys() != bare.state_dict().keys():  # a model may itself have a child `module`
        checkpoint = {key.removeprefix("module."): value for key, value in checkpoint.items()}
    bare.load_state_dict(checkpoint)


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
