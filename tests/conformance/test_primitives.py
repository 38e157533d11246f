"""scatter, gather, parallel_apply and the copies beneath them."""

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import parallel
from torch.nn.parallel import comm

from tests.conformance.helpers import CPU, GPU0, GPU1, Calls, assert_same, ones, raises

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using -1 to represent", "ignore:Was asked to gather"
)


@pytest.mark.parametrize("home", [CPU, GPU0, GPU1], ids=str)
def test_scatter(home):
    x = torch.randn(3, 2, device=home, dtype=torch.double, requires_grad=True)
    chunks = parallel.scatter(x, [0, 1])
    assert [(chunk.device, len(chunk)) for chunk in chunks] == [(GPU0, 2), (GPU1, 1)]
    assert (chunks[0].data_ptr() == x.data_ptr()) == (home == GPU0)
    chunks[1].sum().backward()
    assert x.grad.device == home and x.grad[:, 0].tolist() == [0, 0, 1]
    for check in (gradcheck, gradgradcheck):
        assert check(lambda x: parallel.scatter(x, [0, 1]), x)


@pytest.mark.parametrize(("target", "device"), [(0, GPU0), (1, GPU1), (-1, CPU)])
@pytest.mark.parametrize("shape", [(2, 3), ()])
def test_gather(target, device, shape):
    parts = [torch.randn(shape, device=i, dtype=torch.double, requires_grad=True) for i in (0, 1)]
    whole = parallel.gather(parts, target)
    assert whole.device == device
    assert_same(whole, torch.cat([torch.atleast_1d(part.cpu()) for part in parts]))
    whole.backward(whole.detach())
    assert [part.grad.device for part in parts] == [GPU0, GPU1]
    assert_same([part.grad for part in parts], parts)
    for check in (gradcheck, gradgradcheck):
        assert check(lambda *parts: parallel.gather(parts, target), parts)


def test_gather_takes_the_first_dtype():
    assert parallel.gather([ones(0, 1).long(), ones(1, 1) * 2.5], 0).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: parallel.gather([ones(0, 1), ones(CPU, 1)], 0), AssertionError, "for CPU tensors"),
        (lambda: parallel.gather([ones(0, 1), ones(1, 1, 1)], 0), RuntimeError, "same number of"),
        (lambda: parallel.gather([{"a": ones(0, 1)}, {}], 0), ValueError, "same number of keys"),
        (lambda: parallel.scatter(ones(0), [0, 1]), RuntimeError, "at least a 1-dimensional"),
        (lambda: comm.gather([ones(CPU, 1)]), RuntimeError, "to be CUDA tensors"),
        (lambda: comm.broadcast_coalesced([ones(1, 1)], [0, 1]), RuntimeError, "on devices[0]: 0"),
    ],
)
def test_refusals(call, kind, message):
    with raises(kind, message):
        call()


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_parallel_apply_finds_each_device_from_the_input(mixed_precision):
    layers, inputs = [nn.Linear(2, 2).cuda(i) for i in (0, 1)], [ones(i, 3, 2) for i in (0, 1)]
    with torch.autocast("cuda", enabled=mixed_precision):
        expected = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
        assert_same(parallel.parallel_apply(layers, inputs), expected)
        assert_same(parallel.parallel_apply(layers, [(x,) for x in inputs]), expected)


def test_parallel_apply_reports_the_lowest_failing_replica():
    faulty = Calls(lambda self, _: {}["absent"])
    with raises(
        KeyError, "Caught KeyError in replica 0 on device 0.\nOriginal Traceback", "absent"
    ):
        parallel.parallel_apply([faulty, faulty], [None, None])


def test_copies_into_given_tensors():
    x, parts = torch.arange(3.0), [ones(0, 1), ones(1, 2)]
    comm.scatter(x, out=parts)
    assert_same(comm.gather(parts, out=ones(1, 3)), x)
    copies = comm.broadcast(x, out=[ones(0, 3), ones(1, 3)])
    assert_same(comm.broadcast(x, [0, 1]), copies)
    total = comm.reduce_add(copies, 1)
    assert total.device == GPU1 and total.tolist() == [0, 2, 4]
