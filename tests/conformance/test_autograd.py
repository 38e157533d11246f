"""Gradients are on their tensor's device, wherever Python code gets to see them."""

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.conformance.helpers import CPU, GPU0, GPU1, assert_same, ones, raises


def leaf(device, *shape):
    return torch.rand(shape, device=device, dtype=torch.float64, requires_grad=True)


def written(target, value):
    target[:] = value
    return target


CROSSINGS = {
    "moves": lambda a, b: (a.cuda(1) * b.to(1, torch.float64)).cpu().sin(),
    "cpu scalar": lambda a, b: a.sum() * b.sin(),
    "copy_": lambda a, b: b.clone().copy_(a) * b,
    "slice": lambda a, b: written(torch.zeros_like(a), b) * a,
    "as_tensor": lambda a, b: torch.as_tensor(a, device=b.device) * b,
    "passed through": lambda a, b: a.cuda() + b,
}


@pytest.mark.parametrize("cross", CROSSINGS.values(), ids=CROSSINGS)
def test_gradients_travel_back(cross):
    inputs = leaf(CPU, 2), leaf(0, 2)
    assert gradcheck(cross, inputs) and gradgradcheck(cross, inputs)
    first = torch.autograd.grad(cross(*inputs).square().sum(), inputs, create_graph=True)
    sum(gradient.square().sum().cpu() for gradient in first).backward()
    assert [g.device for g in first] == [x.grad.device for x in inputs] == [CPU, GPU0]


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, second_device):
        return x * 2, x.to(second_device) * 3

    @staticmethod
    def backward(ctx, first, second):
        Pair.seen = first.device, second.device
        return first * 2 + second.to(first.device) * 3, None


pair = Pair.apply  # bound on import, before any GPU is simulated


def test_zeros_for_an_unused_output_are_on_its_device():
    x = leaf(1, 2)
    Pair.apply(x, GPU0)[0].sum().backward()
    assert Pair.seen == (GPU1, GPU0)
    pair(x.sin().cuda(0), GPU0)[1].sum().backward()
    assert Pair.seen == (GPU0, GPU0)


def test_a_library_operator_with_its_own_derivative():
    @torch.library.custom_op("conformance::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    square.register_autograd(
        lambda ctx, gradient: gradient * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(2 * inputs[0]),
    )
    x = leaf(1, 2)
    y = square(x)
    y.sum().backward()
    assert y.device == x.grad.device == GPU1
    assert_same(x.grad, 2 * x)


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda g: g * torch.ones(2), "found at least two devices, cuda:0 and cpu"),
        (lambda g: g.cpu(), "returned an invalid gradient at index 0 - expected device cuda:0"),
    ],
)
def test_mistakes_in_a_custom_backward_are_caught(backward, message):
    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)

    Faulty.backward = staticmethod(lambda ctx, gradient: backward(gradient))
    with raises(RuntimeError, message):
        Faulty.apply(leaf(0, 2)).sum().backward()


def test_the_starting_gradient_must_match_unless_it_is_a_scalar():
    x = leaf(0, 2)
    with raises(RuntimeError, "invalid gradient at index 0 - expected device cuda:0 but got cpu"):
        x.sin().backward(torch.ones(2))
    x.sum().backward(torch.tensor(2.0))
    assert x.grad.tolist() == [2, 2] and x.grad.device == GPU0


@pytest.mark.filterwarnings("ignore")
def test_hooks_of_every_kind_see_the_device():
    seen = {}

    def note(kind, *gradients):
        seen[kind] = {gradient.device for gradient in gradients if gradient is not None}

    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    first.weight.register_hook(lambda g: note("before the move", g))
    first.bias.register_post_accumulate_grad_hook(lambda p: note("accumulated", p.grad))
    first.register_full_backward_hook(lambda _, i, o: note("module", *i, *o))
    second.register_backward_hook(lambda _, i, o: note("old style", *i, *o))
    hidden = first.cuda(1)(ones(CPU, 3, 2, requires_grad=True).cuda(1)).tanh()
    hidden.retain_grad()
    hidden.register_hook(lambda g: g * ones(1, 2))
    hidden.grad_fn.register_prehook(lambda g: note("node", *g))
    second.cuda(1)(hidden).cpu().sum().backward()
    note("retained", hidden.grad)
    assert len(seen) == 6 and all(devices == {GPU1} for devices in seen.values()), seen


def test_a_hook_may_not_move_the_gradient():
    x = leaf(0, 2)
    x.register_hook(lambda gradient: gradient.cpu())
    with raises(RuntimeError, "has changed the type of value"):
        x.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_dropout(reentrant):
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()).double().cuda(1)
    x, gradients = leaf(1, 8, 4), []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x.grad = None
        run(x).sum().backward()
        gradients.append(x.grad)
    assert_same(*gradients)


def test_saved_tensors_can_be_kept_on_the_cpu():
    x, seen = leaf(1, 2), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: seen.append(t.device) or t, lambda t: t
    ):
        x.exp()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        y = x.exp()
    y.sum().backward()
    assert seen == [GPU1] and x.grad.device == GPU1
    assert_same(x.grad, y)


TRANSFORMS = {
    "grad": lambda f, x: func.grad(lambda x: f(x).sum())(x),
    "vmap": lambda f, x: func.vmap(f)(x.expand(3, 2)),
    "per-sample": lambda f, x: func.vmap(func.grad(lambda x: f(x).sum()))(x.expand(3, 2)),
    "jvp": lambda f, x: func.jvp(f, (x,), (x,))[1],
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "hessian": lambda f, x: func.hessian(f)(x),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "vectorised jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_function_transforms(transform):
    def f(x):
        return (x * torch.arange(2.0, device=x.device) * torch.tensor(3.0)).sin()

    x = torch.rand(2)
    result = transform(f, x.cuda(1))
    assert result.device == GPU1
    assert_same(result, transform(f, x))
    with raises(RuntimeError, "Expected all tensors to be on the same device"):
        transform(lambda x: x * torch.ones(2), x.cuda(1))


@pytest.mark.filterwarnings("ignore")
def test_forward_mode():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(ones(0, 2), ones(0, 2))
        tangent = forward_ad.unpack_dual(dual.cuda(1).square()).tangent
    assert tangent.device == GPU1 and tangent.tolist() == [2, 2]


def test_another_dispatch_mode_works_alongside():
    layer = nn.Linear(4, 4, bias=False).cuda()
    with FlopCounterMode(display=False) as counter:
        layer(ones(0, 2, 4)).tanh().sum().backward()
    assert counter.get_total_flops() == 128 and layer.weight.grad.device == GPU0
