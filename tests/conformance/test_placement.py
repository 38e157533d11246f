"""Where a tensor ends up when it is made, moved, converted, copied or printed."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, zeros

from tests.conformance.helpers import CPU, GPU0, GPU1, assert_same, ones, raises

MAKERS = {
    "imported early": lambda d: zeros(2, device=d),
    "arange": lambda d: torch.arange(3, device=d),
    "eye": lambda d: torch.eye(2, device=d),
    "empty of size 0": lambda d: torch.empty(0, device=d),
    "randperm": lambda d: torch.randperm(3, device=d),
    "normal": lambda d: torch.normal(0, 1, (2,), device=d),
    "tril_indices": lambda d: torch.tril_indices(2, 2, device=d),
    "tensor": lambda d: torch.tensor([1, 2], device=d),
    "as_tensor": lambda d: torch.as_tensor([1], device=d),
    "like": lambda d: torch.ones_like(torch.ones(2), device=d),
    "new_full": lambda d: torch.ones(2).new_full((2,), 3, device=d),
    "sparse": lambda d: torch.sparse_coo_tensor([[0]], [1.0], (2,), device=d),
    "to": lambda d: torch.ones(2).to(d),
    "to by keyword": lambda d: torch.ones(2).to(device=d, dtype=torch.half, non_blocking=True),
    "cuda": lambda d: torch.ones(2).cuda(d),
    "layer": lambda d: nn.Linear(2, 2, device=d).weight,
    "Module.to": lambda d: nn.BatchNorm1d(2).to(d).running_mean,
    "to_empty": lambda d: nn.Linear(2, 2, device="meta").to_empty(device=d).weight,
}


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_every_way_to_name_a_device(make):
    assert [make(name).device for name in (1, "cuda:1", GPU1, "cuda")] == [GPU1] * 3 + [GPU0]
    with torch.cuda.device(1):
        assert make("cuda").device == GPU1


FOLLOWERS = {
    "view": lambda x: x.T[0, ::2],
    "data": lambda x: x.data,
    "parameter": nn.Parameter,
    "double": lambda x: x.double(),
    "to dtype": lambda x: x.to(torch.int8),
    "to copy": lambda x: x.to(copy=True),
    "type": lambda x: x.type(torch.int64),
    "type_as": lambda x: torch.ones(1, dtype=torch.int8).type_as(x),
    "to other": lambda x: torch.ones(1).to(x),
    "Module.to other": lambda x: nn.Linear(1, 1).to(x).weight,
    "new": lambda x: x.new([1.0, 2.0]),
    "new_tensor": lambda x: x.new_tensor([1.0]),
    "new_tensor of CPU data": lambda x: x.new_tensor(torch.ones(2)),
    "new_zeros": lambda x: x.new_zeros(3),
    "rand_like": torch.rand_like,
    "as_tensor": torch.as_tensor,
    "tensor": torch.tensor,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "list index": lambda x: x[[0, 1]],
    "array index": lambda x: x[np.array([0, 1])],
    "mask": lambda x: x[x > 0],
    "iteration": lambda x: next(iter(x)),
    "reflected": lambda x: 2 ** (1 / (3 - x)),
    "named result": lambda x: x.max(0).indices,
    "unflatten": lambda x: x.unflatten(0, (1, 2)),
    "unique": lambda x: x.unique(return_counts=True)[1],
    "one_hot": lambda x: F.one_hot(x.long()),
    "einsum": lambda x: torch.einsum("ij,jk", x, x),
    "out": lambda x: torch.arange(4.0, out=x.new_empty(0)),
    "sparse indices": lambda x: x.to_sparse().indices(),
    "csr": lambda x: x.to_sparse_csr().crow_indices(),
    "nested": lambda x: torch.nested.as_nested_tensor([x, x[:1]], layout=torch.jagged).values(),
    "strided nested": lambda x: torch.nested.nested_tensor([x, x[:1]]).unbind()[1],
    "distribution": lambda x: torch.distributions.Normal(x, 1.0).sample(),
    "categorical": lambda x: torch.distributions.Categorical(logits=x).sample(),
    "operator overload": lambda x: torch.ops.aten.sin.default(x),
    "shared": lambda x: x.share_memory_(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("derive", FOLLOWERS.values(), ids=FOLLOWERS)
def test_results_follow_their_inputs(derive):
    assert derive(ones(1, 2, 2)).device == GPU1


def test_a_tensor_used_as_a_number_does_not_place_the_result():
    n = torch.tensor(2, device=1)
    made = (
        torch.zeros(n),
        torch.arange(n),
        torch.tensor([n, n]),
        torch.ones(4)[:n],
        torch.ones(4)[n],
    )
    assert {tensor.device for tensor in made} == {CPU}


def test_what_a_tensor_says_about_itself():
    x, host = ones(1, 2), ones("cpu", 2)
    assert (x.is_cuda, x.is_cpu, x.get_device(), x.type()) == (
        True,
        False,
        1,
        "torch.cuda.FloatTensor",
    )
    assert (host.is_cuda, host.is_cpu, host.get_device()) == (False, True, -1)
    assert type(x) is torch.Tensor and x.untyped_storage().device == GPU1
    assert repr(x) == "tensor([1., 1.], device='cuda:1')"
    assert repr(nn.Parameter(x)).endswith("device='cuda:1', requires_grad=True)")
    assert repr(ones(None, requires_grad=True).cuda()).endswith("grad_fn=<ToCopyBackward0>)")
    assert (f"{x[0]:.1f}", x.tolist(), x[0].item(), bool(x[0])) == ("1.0", [1, 1], 1, True)


def test_moving_copies_and_staying_does_not():
    x = ones(0, 2)
    assert x.cuda() is x and x.to(0) is x and x.to("cuda", torch.float32) is x
    for moved in (x.cpu(), x.cuda(1), x.to(0, copy=True), x.to(1, torch.float32, False, True)):
        moved.zero_()
    assert x.tolist() == [1, 1] and x.device == GPU0
    assert x.to("meta").device.type == torch.empty_like(x, device="meta").device.type == "meta"
    with raises(NotImplementedError, "Cannot copy out of meta tensor"):
        x.to("meta").cuda()


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.asarray])
def test_conversion_leaves_its_source_on_the_cpu(convert):
    tensor, array = torch.ones(2), np.ones(2)
    for source in (tensor, array):
        convert(source, device="cuda").zero_()
        assert source.sum() == 2
    assert tensor.device == CPU


def test_numpy_needs_a_copy_on_the_cpu():
    x = ones(0, 2)
    for convert in (torch.Tensor.numpy, np.asarray):
        with raises(
            TypeError, "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu()"
        ):
            convert(x)
    x.numpy(force=True).fill(0)
    assert x.cpu().numpy().tolist() == [1, 1]


def test_memory_format_survives_a_move():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert x.cuda().stride() == x.stride()
    assert x.cuda(memory_format=torch.contiguous_format).is_contiguous()


@pytest.mark.filterwarnings("ignore")
def test_legacy_tensor_types():
    x = torch.cuda.FloatTensor([1, 2])
    assert x.device == GPU0 and isinstance(x, torch.cuda.FloatTensor)
    assert not isinstance(x.cpu(), torch.cuda.FloatTensor)
    assert x.cpu().type(torch.cuda.LongTensor).type() == "torch.cuda.LongTensor"
    assert x.cuda(1).type("torch.cuda.DoubleTensor").device == GPU1
    assert x.type(torch.FloatTensor).device == CPU


def test_default_device():
    with torch.device("cuda:1"):
        made = torch.ones(1), torch.tensor(1), nn.Linear(1, 1).weight, torch.ones(1, device="cpu")
        assert torch.get_default_device() == GPU1
    assert [tensor.device for tensor in made] == [GPU1, GPU1, GPU1, CPU]
    torch.set_default_device("cuda")
    try:
        assert torch.randn(1).device == GPU0
    finally:
        torch.set_default_device(None)
    assert torch.ones(1).device == CPU


def test_a_device_that_is_not_there():
    for use in (torch.ones(1).to, torch.cuda.set_device, lambda d: torch.ones(1, device=d)):
        with raises(
            torch.AcceleratorError, "invalid device ordinal\nGPU device may be out of range"
        ):
            use("cuda:99")


def test_moving_a_module_keeps_its_parameters_and_takes_their_gradients():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    layer(torch.ones(2)).sum().backward()
    for device in (GPU1, GPU0, CPU):
        layer.to(device)
        assert layer.weight is weight and weight.device == weight.grad.device == device


def test_pinned_memory():
    x = torch.ones(2)
    assert x.pin_memory().is_pinned() and not x.is_pinned()
    assert torch.empty(2, pin_memory=True).is_pinned()
    assert x.pin_memory().device == CPU and not x.pin_memory().cuda().is_pinned()
    with raises(RuntimeError, "cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors"):
        x.cuda().pin_memory()


def test_a_subclass_keeps_its_type_and_its_device():
    class Marked(torch.Tensor):
        pass

    leaf = ones("cpu", 2, requires_grad=True)
    result = F.relu(leaf.as_subclass(Marked).cuda(1) * 2)
    assert type(result) is Marked and result.device == GPU1 and "cuda:1" in repr(result)
    nn.parallel.gather([result], 0).sum().backward()
    assert_same(leaf.grad, torch.full((2,), 2.0))


def test_each_thread_has_its_own_current_device():
    class Worker(threading.Thread):
        def run(self):
            self.made = torch.ones(1, device="cuda") * 2

    with torch.cuda.device(1):
        worker = Worker()
        worker.start()
        worker.join()
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: ones(1, 1).exp().device).result() == GPU1
    assert worker.made.device == GPU0


def test_histc_counts_integers():
    counts = torch.histc(torch.tensor([0, 2, 2], dtype=torch.int32).cuda(1), bins=3, min=0, max=2)
    assert (counts.tolist(), counts.dtype, counts.get_device()) == ([1, 0, 2], torch.int32, 1)
