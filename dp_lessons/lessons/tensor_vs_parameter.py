"""Lesson 05: a replica's weights are new, plain tensors."""

import copy
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dp_lessons.exercises import Exercise, Lesson, Mistake, Question, predictions
from dp_lessons.exercises.trial import Trial, columns
from dp_lessons.lessons.split_args import KEYWORD_ERRORS


class ForumLinear(nn.Linear):
    """Keeps the adapted, "fast" weights as attributes of the ordinary, "slow" ones."""

    weight: Any
    bias: Any

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__(n_in, n_out)
        self.weight.fast = None
        self.bias.fast = None

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.fast is None:
            return super().forward(input)
        return F.linear(input, self.weight.fast, self.bias.fast)


SLOW = Mistake(
    "falls back to the slow weights",
    "That is what the model's own weights give. The error is gone, but so is the adaptation.",
)
FIRST_ORDER = Mistake(
    "first order only",
    "The loss is right, but this is first-order MAML: the inner gradient is being treated as a "
    "constant. How do you make a gradient differentiable?",
)
FAST_ERRORS = {
    **KEYWORD_ERRORS,
    "no attribute 'fast'": Mistake(
        "attribute on a Parameter", "A replica's weights are new tensors, without your attributes."
    ),
    "stateless API": Mistake(
        "functional_call on the wrapper",
        "Torch refuses `functional_call` on a DataParallel itself. It does not mind one level "
        "further in, or one level further out.",
    ),
    "same device": Mistake(
        "fast weights stay on GPU 0",
        "Plain attributes, and a model that forward closes over, are shared and not replicated. "
        "What does `replicate` copy, with gradients?",
    ),
}


def _seen(index: int, look: Callable[[Any], Any], grad: bool = True) -> Any:
    wrapped = nn.DataParallel(ForumLinear(2, 2).cuda())
    with torch.set_grad_enabled(grad):
        return look(wrapped.replicate(wrapped.module, [0, 1])[index])


def _has_fast(layer: Any) -> bool:
    return hasattr(layer.weight, "fast")


def _network(t: Trial) -> tuple[nn.Module, dict[str, Tensor]]:
    """A float64 model on GPU 0, and a CPU twin of each weight."""
    sizes = [t.width, 9, 10, 1] if t.rows % 2 else [t.width, 9, 1]
    stack: list[nn.Module] = []
    for n_in, n_out in itertools.pairwise(sizes):
        stack += [nn.Linear(n_in, n_out), nn.Tanh()]
    model = nn.Sequential(*stack[:-1]).double()
    twins = {name: p.detach().clone().requires_grad_() for name, p in model.named_parameters()}
    return model.cuda(), twins


def _by_formula(weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
    values = list(weights.values())
    for i in range(0, len(values), 2):
        x = (x.tanh() if i else x) @ values[i].T + values[i + 1]
    return x


def _require_unchanged(model: nn.Module, own: dict[str, Any], twins: Any, t: Trial) -> None:
    advice = "The slow weights are needed again for the next task. Lend the model the fast ones."
    mistake = Mistake("changes the model", advice)
    now = dict(model.named_parameters())
    same = now.keys() == own.keys() and all(now[name] is own[name] for name in own)
    t.require(same, "the model no longer had the same parameters", mistake)
    saved = Mistake(
        "fast weights are saved", "A buffer can stay out of checkpoints: see lesson 01."
    )
    t.equal("the list of state_dict() keys", sorted(model.state_dict()), sorted(own), saved)
    for name, parameter in own.items():
        t.close(f"the model's own {name}", parameter, twins[name], otherwise=mistake)


def _test_carry(run_fast: Any, t: Trial) -> None:
    model, slow = _network(t)
    own = dict(model.named_parameters())
    for grad, rows in [(True, t.rows), (False, t.rows), (True, 1)]:
        x = t.batch(rows, t.width).double()
        t.now("with gradients" if grad else "under no_grad", x=x)
        twins = {name: torch.randn_like(w).requires_grad_() for name, w in slow.items()}
        leaves = {name: w.detach().cuda().requires_grad_() for name, w in twins.items()}
        fast = {name: w.clone() for name, w in leaves.items()}  # as in MAML, these are not leaves
        with t.parallel(columns(1), rows=rows), torch.set_grad_enabled(grad):
            out = run_fast(model, fast, x.cuda())
        expected = _by_formula(twins, x)
        t.close("the output", out, expected, {SLOW: _by_formula(slow, x)})
        if grad:
            t.gradients(out, {f"fast[{k!r}]": w for k, w in leaves.items()}, expected, twins)
        _require_unchanged(model, own, slow, t)


def _test_maml(maml_loss: Any, t: Trial) -> None:
    model, slow = _network(t)
    own = dict(model.named_parameters())
    tasks = [(t.batch(n, t.width).double(), t.batch(n, 1).double()) for n in (t.rows, t.rows + 2)]
    (x, y), (x_query, y_query) = tasks
    inner_lr = t.width / 20
    t.now(x=x, inner_lr=inner_lr)

    def by_formula(second_order: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
        weights = list(slow.values())
        inner = (_by_formula(slow, x) - y).square().mean()
        slopes = torch.autograd.grad(inner, weights, create_graph=second_order)
        moved = {k: slow[k] - inner_lr * slope for k, slope in zip(slow, slopes, strict=True)}
        outer = (_by_formula(moved, x_query) - y_query).square().mean()
        return outer, torch.autograd.grad(outer, weights)

    with t.parallel(columns(1), passes=2):
        loss = maml_loss(model, *[(a.cuda(), b.cuda()) for a, b in tasks], inner_lr)
    expected, exact = by_formula(True)
    t.close(
        "the loss", loss, expected, {SLOW: (_by_formula(slow, x_query) - y_query).square().mean()}
    )
    _require_unchanged(model, own, slow, t)
    loss.backward()
    for name, wanted, rough in zip(own, exact, by_formula(False)[1], strict=True):
        t.close(f"the meta-gradient of {name}", own[name].grad, wanted, {FIRST_ORDER: rough})


_OUTPUTS = "With gradients on, every replica's weights are outputs of a differentiable copy."
_NO_GRAD = "Without gradients, the GPU that already has the tensor is handed that very object."

LESSON = Lesson(
    "05_tensor_vs_parameter",
    "Tensor or Parameter",
    "`'Tensor' object has no attribute 'fast'`",
    (
        Exercise(
            "tensor-vs-parameter/inspect",
            "Inspect a replica",
            answer="facts",
            kind="predict",
            points=1,
            minutes=5,
            test=predictions(
                {
                    "replica 0's weight is a Parameter": Question(
                        partial(_seen, 0, lambda r: isinstance(r.weight, nn.Parameter)), _OUTPUTS
                    ),
                    "replica 1's weight has a grad_fn": Question(
                        partial(_seen, 1, lambda r: r.weight.grad_fn is not None), _OUTPUTS
                    ),
                    "replica 1's parameters() yields something": Question(
                        partial(_seen, 1, lambda r: bool(list(r.parameters()))),
                        "Only Parameters are registered. The copies are plain attributes.",
                    ),
                    "under no_grad, replica 0's weight has .fast": Question(
                        partial(_seen, 0, _has_fast, grad=False), _NO_GRAD
                    ),
                    "under no_grad, replica 1's weight has .fast": Question(
                        partial(_seen, 1, _has_fast, grad=False),
                        "A copy on another GPU has the values, and nothing else.",
                    ),
                    "a deepcopy's weight has .fast": Question(
                        lambda: _has_fast(copy.deepcopy(ForumLinear(2, 2))),
                        "Copying a Parameter builds a new one from its data.",
                    ),
                },
                choices=(True, False),
            ),
            hints=(
                "A Parameter is a leaf: gradients stop there. Could they then reach the original?",
                "Under `no_grad` there is no graph to build, and GPU 0 needs no copy.",
            ),
        ),
        Exercise(
            "tensor-vs-parameter/carry",
            "Carry the fast weights",
            answer="run_fast",
            points=4,
            minutes=15,
            test=_test_carry,
            errors=FAST_ERRORS,
            hints=(
                "Three things reach a replica: parameters, buffers and arguments. Any of them can "
                "carry a gradient back, so long as you do not make a new leaf.",
                "One way: pass the dict whole, as in lesson 04, to a small module whose `forward` "
                "moves it and calls `functional_call(self.model, ...)`.",
                "Another: `functional_call` on `nn.Sequential(nn.DataParallel(model))`. Print that "
                "parent's `named_parameters()` to see the names it expects.",
            ),
        ),
        Exercise(
            "tensor-vs-parameter/maml",
            "Second-order MAML across GPUs",
            answer="maml_loss",
            points=4,
            minutes=10,
            test=_test_maml,
            errors=FAST_ERRORS,
            hints=(
                "The support pass uses the model's own weights, so a plain DataParallel will do. "
                "The query pass is exercise 2.",
                "The fast weights depend on the slow ones twice: directly, and through the "
                "gradient. Read about `create_graph` in `help(torch.autograd.grad)`.",
            ),
        ),
    ),
)
