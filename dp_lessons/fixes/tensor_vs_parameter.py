"""Running a model with other weights than its own under DataParallel, and MAML built on that."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

# %% tensor-vs-parameter/inspect
facts = {
    "replica 0's weight is a Parameter": False,  # an output of the copy, like all the others
    "replica 1's weight has a grad_fn": True,  # which is how gradients get home
    "replica 1's parameters() yields something": False,
    "under no_grad, replica 0's weight has .fast": True,  # handed the original itself
    "under no_grad, replica 1's weight has .fast": False,
    "a deepcopy's weight has .fast": False,
}


# %% tensor-vs-parameter/carry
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


# %% tensor-vs-parameter/maml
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
