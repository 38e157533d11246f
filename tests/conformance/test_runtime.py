"""Random numbers, and the everyday parts of `torch.cuda` and `torch.accelerator`."""

import copy
import re
from importlib.resources import files

import pytest
import torch
import torch.cuda.comm
from torch import nn
from torch.cuda import current_device, is_available

from tests.conformance.helpers import GPU0, GPU1, assert_same, ones, raises


def test_each_device_has_its_own_sequence():
    torch.manual_seed(5)
    host_state = torch.get_rng_state()
    first, later = torch.rand(4, device=0), torch.rand(4, device=0)
    assert torch.equal(torch.rand(4, device=1).cuda(0), first) and not torch.equal(first, later)
    nn.Dropout()(first)
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.cuda.manual_seed_all(5)
    assert torch.equal(torch.rand(4, device=0), first) and torch.cuda.initial_seed() == 5


def test_state_can_be_saved_and_forked():
    states = torch.cuda.get_rng_state_all()
    with torch.random.fork_rng([1]):
        expected = torch.randn(3, device=1)
    assert torch.equal(torch.randn(3, device=1), expected)
    torch.cuda.set_rng_state_all(states)
    assert torch.equal(torch.randn(3, device=1), expected)


def test_seeded_dropout_in_replicas_repeats():
    model, outputs = nn.DataParallel(nn.Sequential(*[nn.Dropout(0.02) for _ in range(20)])), []
    for _ in range(5):
        torch.manual_seed(1)
        outputs.append(model(ones(0, 4, 50)))
    assert all(torch.equal(output, outputs[0]) for output in outputs)
    assert not torch.equal(model(ones(0, 4, 50)), outputs[0])


def test_generators_belong_to_a_kind_of_device():
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert generator.device.type == "cuda" and isinstance(generator, torch.Generator)
    twin = copy.deepcopy(generator)
    drawn = torch.rand(3, device="cuda", generator=generator)
    assert torch.equal(drawn, ones(0, 3).uniform_(generator=twin))
    default = torch.cuda.default_generators[0]
    assert not torch.equal(*(torch.rand(3, device=0, generator=default) for _ in range(2)))
    with raises(RuntimeError, "Expected a 'cpu' device type for generator but found 'cuda'"):
        torch.rand(3, generator=generator)
    with raises(RuntimeError, "Expected a 'cuda' device type for generator but found 'cpu'"):
        torch.multinomial(drawn, 1, generator=torch.Generator())


def test_the_current_device():
    assert is_available() and torch.cuda.device_count() == torch.accelerator.device_count() == 2
    assert torch.accelerator.current_accelerator().type == "cuda" and torch.device(1) == GPU1
    assert torch.get_device_module() is torch.cuda
    with torch.accelerator.device_index(1):
        assert current_device() == 1
        with torch.cuda.device_of(ones(0)):
            assert torch.accelerator.current_device_index() == 0
        torch.cuda.set_device(GPU0)
        assert current_device() == 0
    torch.cuda.synchronize()
    torch.accelerator.synchronize(1)


def test_properties():
    properties = torch.cuda.get_device_properties(1)
    assert properties.name == torch.cuda.get_device_name(1) and properties.total_memory > 0
    assert torch.cuda.get_device_capability(1) == (properties.major, properties.minor)
    with raises(AssertionError, "Invalid device id"):
        nn.DataParallel(nn.Linear(1, 1), device_ids=[0, 99])


def test_streams_and_events():
    side, default = torch.cuda.Stream(1), torch.cuda.default_stream(1)
    side.wait_stream(default)
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != default
        x = torch.ones(2, device="cuda") * 2
        done = side.record_event()
    assert torch.cuda.current_stream(1) == default and current_device() == 0
    default.wait_event(done)
    x.record_stream(default)
    done.synchronize()
    assert done.query() and side.device == x.device == GPU1 and x.tolist() == [2, 2]


def test_every_property_of_a_device_and_a_stream():
    stubs = (files("torch") / "_C" / "__init__.pyi").read_text(encoding="utf-8")
    fields = re.findall(r"(\w+):", stubs.split("class _CudaDeviceProperties:")[1].split("\n\n")[0])
    properties = torch.cuda.get_device_properties(0)
    assert len(fields) > 8 and [name for name in fields if not hasattr(properties, name)] == []
    least, greatest = torch.cuda.Stream.priority_range()
    assert greatest <= least


@pytest.mark.parametrize("name", ["FloatTensor", "LongTensor"])
def test_a_legacy_cpu_constructor_refuses_a_tensor_on_a_gpu(name):
    kind = getattr(torch, name)
    with pytest.raises(TypeError):
        kind(ones(0, 3, dtype=kind.dtype))


def test_local_response_norm_takes_half():
    x = ones(0, 1, 4, 3, 3)
    assert_same(nn.LocalResponseNorm(2)(x.half()).float(), nn.LocalResponseNorm(2)(x), tol=1e-2)


def test_scatter_into_outputs_of_the_wrong_shape():
    for first in (ones(0, 1, 2, 4), ones(0, 2, 3)):
        with raises(RuntimeError, "Output tensor at index 0 has incorrect shape"):
            torch.cuda.comm.scatter(ones(0, 4, 4), out=[first, ones(1, 2, 4)])
    with raises(RuntimeError, "Total size for output tensors along scatter dim 0 does not match"):
        torch.cuda.comm.scatter(ones(0, 4, 4), dim=-2, out=[ones(0, 1, 4), ones(1, 2, 4)])
