"""Pickling, saving and loading keep the device."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from tests.conformance.helpers import CPU, GPU0, GPU1, assert_same, ones, raises


def reloaded(value, zipped=True, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=zipped)
    buffer.seek(0)
    return torch.load(buffer, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "duplicate",
    [
        reloaded,
        lambda x: reloaded(x, False, weights_only=False),
        lambda x: pickle.loads(pickle.dumps(x)),
        copy.deepcopy,
    ],
)
def test_each_tensor_returns_to_its_device(duplicate):
    tensors = [ones(CPU, 2), ones(0), ones(1, 0), nn.Parameter(ones(1, 2)), ones(1, 2).to_sparse()]
    copies = duplicate(tensors)
    assert [t.device for t in copies] == [t.device for t in tensors]
    assert_same(copies, tensors)


@pytest.mark.parametrize(
    ("location", "devices"),
    [
        ("cpu", [CPU, CPU]),
        ("cuda", [GPU0, GPU0]),
        (GPU1, [GPU1, GPU1]),
        ({"cuda:0": "cuda:1"}, [CPU, GPU1]),
        (lambda storage, _: storage, [CPU, CPU]),
        (lambda storage, _: storage.cuda(1), [GPU1, GPU1]),
    ],
)
def test_map_location(location, devices):
    loaded = reloaded([ones(CPU, 2), ones(0, 2)], map_location=location)
    assert [tensor.device for tensor in loaded] == devices
    assert [tensor.tolist() for tensor in loaded] == [[1, 1]] * 2


def test_loading_onto_a_gpu_that_is_not_there():
    with raises(RuntimeError, "Attempting to deserialize object on CUDA device 99"):
        reloaded(ones(0, 2), map_location="cuda:99")


def test_views_still_share_memory(tmp_path):
    x = ones(1, 4)
    torch.save([x, x[2:]], tmp_path / "views.pt")
    whole, part = torch.load(tmp_path / "views.pt", mmap=True)
    part.zero_()
    assert whole.tolist() == [1, 1, 0, 0] and whole.device == GPU1


def test_state_dicts_are_copied_to_where_the_parameters_are():
    source, target = nn.Linear(2, 2).cuda(), nn.Linear(2, 2).cuda(1)
    optimizers = [torch.optim.Adam(layer.parameters()) for layer in (source, target)]
    source(ones(0, 2)).sum().backward()
    optimizers[0].step()
    target.load_state_dict(reloaded(source.state_dict()))
    optimizers[1].load_state_dict(reloaded(optimizers[0].state_dict()))
    assert_same(target.weight, source.weight)
    state = optimizers[1].state[target.weight]
    assert (target.weight.device, state["exp_avg"].device, state["step"].device) == (
        GPU1,
        GPU1,
        CPU,
    )
    target.load_state_dict(source.state_dict(), assign=True)
    assert target.weight.device == GPU0
