"""Running a model with other weights than its own under DataParallel, and MAML built on that."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call


class WithFast(nn.Module):
    """Holds fast weights as buffers, which are replicated along with their gradient history."""

    def __init__(self, model: nn.Module, fast: dict[str, Tensor]) -> None:
        super().__init__()
        self.model = model
        self.names = list(fast)
        for i, weight in enumerate(fast.values()):
            self.register_buffer(f"fast{i}", weight, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        fast = {name: getattr(self, f"fast{i}") for i, name in enumerate(self.names)}
        return functional_call(self.model, fast, (x,))


def run_fast(model: nn.Module, fast: dict[str, Tensor], x: Tensor) -> Tensor:
    """`model(x)` across all GPUs, with `fast` standing in for the parameters of those names."""
    return nn.DataParallel(WithFast(model, fast))(x)


def maml_loss(
    model: nn.Module,
    support: tuple[Tensor, Tensor],
    query: tuple[Tensor, Tensor],
    inner_lr: float,
) -> Tensor:
    """The mean squared error on `query` after one gradient step on `support`, across all GPUs.

    Its gradient is the exact, second-order meta-gradient. Frozen parameters are not adapted.
    """
    # functional_call refuses a DataParallel, but not a parent of one.
    parent = nn.Sequential(nn.DataParallel(model))
    slow = {name: p for name, p in parent.named_parameters() if p.requires_grad}
    inner = F.mse_loss(parent(support[0]), support[1])
    grads = torch.autograd.grad(inner, list(slow.values()), create_graph=True)
    fast = {name: slow[name] - inner_lr * g for name, g in zip(slow, grads, strict=True)}
    return F.mse_loss(functional_call(parent, fast, (query[0],)), query[1])
