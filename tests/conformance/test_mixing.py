"""What CUDA allows across devices, and what it says when it refuses."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from tests.conformance.helpers import CPU, GPU0, GPU1, ones, raises

SAME = "Expected all tensors to be on the same device, but "


def found(first, second):
    return f"{SAME}found at least two devices, {first} and {second}!"


def got(argument, its, first, wrapper):
    return (
        f"{SAME}got {argument} is on {its}, different from other tensors on {first} "
        f"(when checking argument in method wrapper_CUDA_{wrapper})"
    )


def index(device, *shape):
    return torch.zeros(shape, dtype=torch.long, device=device)


def assign(target, where, value):
    target[where] = value
    return target


# fmt: off
REFUSED = {
    "add": (lambda: ones(0, 2) + ones(1, 2), found(GPU0, GPU1)),
    "cpu first": (lambda: ones(CPU, 2) * ones(0, 2), found(GPU0, CPU)),
    "cpu of shape (1,)": (lambda: ones(0, 2) + ones(CPU, 1), found(GPU0, CPU)),
    "scalar on another gpu": (lambda: ones(1, 2) > ones(0), found(GPU1, GPU0)),
    "cpu scalar written": (lambda: ones(CPU).add_(ones(0)), found(GPU0, CPU)),
    "out": (lambda: torch.sin(ones(0, 2), out=ones(CPU, 2)), found(GPU0, CPU)),
    "lerp": (lambda: ones(1, 2).lerp_(ones(0, 2), 0.5), found(GPU1, GPU0)),
    "where": (lambda: torch.where(ones(0, 2) > 0, ones(CPU, 2), 0.0), found(GPU0, CPU)),
    "mse_loss": (lambda: F.mse_loss(ones(0, 2), ones(CPU, 2)), found(GPU0, CPU)),
    "foreach": (lambda: torch._foreach_add_([ones(0, 2)], [ones(1, 2)]), found(GPU0, GPU1)),
    "linear": (lambda: nn.Linear(2, 2).cuda()(ones(1, 3, 2)), got("mat1", GPU1, GPU0, "addmm")),
    "cpu linear": (lambda: nn.Linear(2, 2)(ones(0, 3, 2)), got("mat1", GPU0, CPU, "addmm")),
    "mm": (lambda: ones(1, 2, 2) @ ones(0, 2, 2), got("mat2", GPU0, GPU1, "mm")),
    "einsum": (lambda: torch.einsum("ij,jk", ones(1, 2, 2), ones(0, 2, 2)), "wrapper_CUDA_bmm"),
    "conv": (lambda: nn.Conv1d(1, 1, 1).cuda()(ones(1, 1, 1, 2)),
             got("weight", GPU0, GPU1, "_cudnn_convolution")),
    "cpu conv": (lambda: nn.Conv2d(1, 1, 1)(ones(0, 1, 1, 2, 2)),
                 "Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should"),
    "cat": (lambda: torch.cat([ones(0, 2), ones(1, 2)]), got("tensors", GPU1, GPU0, "cat")),
    "stack": (lambda: torch.stack([ones(0), ones(CPU)]), got("tensors", CPU, GPU0, "cat")),
    "embedding": (lambda: nn.Embedding(2, 2).cuda()(index(CPU, 3)),
                  got("index", CPU, GPU0, "_index_select")),
    "cross_entropy": (lambda: F.cross_entropy(ones(0, 2, 2), index(CPU, 2)),
                      got("target", CPU, GPU0, "nll_loss_forward")),
    "layer_norm": (lambda: nn.LayerNorm(2).cuda()(ones(1, 2)),
                   got("weight", GPU0, GPU1, "_native_layer_norm")),
    "batch_norm": (lambda: nn.BatchNorm1d(2).cuda()(ones(1, 2, 2)), "_batch_norm)"),
    "gather": (lambda: ones(0, 2).gather(0, index(CPU, 1)), got("index", CPU, GPU0, "gather")),
    "scatter_add": (lambda: ones(0, 2).scatter_add(0, index(CPU, 1), ones(0, 1)), SAME),
    "index_add": (lambda: ones(0, 2).index_add_(0, index(CPU, 1), ones(0, 1)), SAME),
    "index_copy": (lambda: ones(0, 2).index_copy(0, index(CPU, 1), ones(0, 1)), SAME),
    "masked_select": (lambda: ones(0, 2).masked_select(ones(CPU, 2) > 0), SAME),
    "clamp": (lambda: ones(0, 2).clamp(min=ones(CPU)), f"{SAME}got min is on cpu"),
    "equal": (lambda: torch.equal(ones(0, 2), ones(CPU, 2)), got("other", CPU, GPU0, "_equal")),
    "allclose": (lambda: torch.allclose(ones(0, 2), ones(1, 2)), SAME),
    "attention": (lambda: F.scaled_dot_product_attention(
        ones(0, 1, 2, 2), ones(1, 1, 2, 2), ones(0, 1, 2, 2)),
        "Expected query, key, and value to have the same device"),
    "cpu[gpu]": (lambda: ones(CPU, 2)[index(0, 1)],
                 "indices should be either on cpu or on the same device as the indexed tensor"),
    "gpu[other]": (lambda: ones(1, 2)[ones(0, 2) > 0], "as the indexed tensor (cuda:1)"),
    "mask written": (lambda: assign(ones(1, 2), ones(0, 2) > 0, 0.0), "indexed tensor (cuda:1)"),
    "indexed value": (lambda: assign(ones(0, 2), index(0, 2), ones(CPU, 2)), found(GPU0, CPU)),
    "listed value": (lambda: assign(ones(CPU, 2), [0, 1], ones(0, 2)), found(GPU0, CPU)),
    "masked_fill": (lambda: ones(0, 2).masked_fill(ones(CPU, 2) > 0, 0),
                    "expected self and mask to be on the same device, but got mask on cpu"),
    "lstm": (lambda: nn.LSTM(2, 2).cuda()(ones(1, 1, 1, 2)),
             "parameter tensors are not at the same device, found input tensor at cuda:1"),
    "gru state": (lambda: nn.GRU(2, 2).cuda()(ones(0, 1, 1, 2), ones(CPU, 1, 1, 2)),
                  "found input tensor at cuda:0 and hidden tensor at cpu"),
    "lengths": (lambda: pack_padded_sequence(ones(0, 2, 1), index(0, 1) + 1),
                "'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda:0 Long"),
    "tensor_split": (lambda: ones(0, 2).tensor_split(index(0, 1)), "on cpu, but it's on cuda:0"),
    "meshgrid": (lambda: torch.meshgrid(ones(0, 2), ones(1, 2), indexing="ij"), "the same device"),
    "set_": (lambda: ones(0, 2).set_(ones(CPU, 2)), "Attempted to set the storage of a tensor"),
    "grad": (lambda: setattr(ones(0, 2), "grad", ones(CPU, 2)), "gradient with device type 'cpu'"),
}

ALLOWED = {
    "cpu scalar": (lambda: ones(1, 2) * ones(CPU), GPU1),
    "cpu scalar first": (lambda: ones(CPU) - ones(1, 2), GPU1),
    "two scalars": (lambda: ones(CPU) / ones(1), GPU1),
    "in place": (lambda: ones(1, 2).add_(ones(CPU)), GPU1),
    "comparison": (lambda: ones(CPU) < ones(1, 2), GPU1),
    "where": (lambda: torch.where(ones(1, 2) > 0, ones(CPU), ones(CPU)), GPU1),
    "where with a number": (lambda: torch.where(ones(1, 2) > 0, ones(CPU), 0), GPU1),
    "cpu indices": (lambda: ones(1, 2, 2)[index(CPU, 3), index(1, 3)], GPU1),
    "cpu mask": (lambda: ones(1, 2)[ones(CPU, 2) > 0], GPU1),
    "scalar index": (lambda: ones(0, 2)[index(1)], GPU0),
    "cpu indices written": (lambda: assign(ones(1, 2), index(CPU, 1), ones(1, 1)), GPU1),
    "cpu mask written": (lambda: assign(ones(1, 2), ones(CPU, 2) > 0, 0.0), GPU1),
    "scalar value": (lambda: assign(ones(1, 2), index(1, 1), ones(0)), GPU1),
    "slice from cpu": (lambda: assign(ones(1, 2), slice(1), ones(CPU, 1)), GPU1),
    "slice to cpu": (lambda: assign(ones(CPU, 2), slice(1), ones(1, 1)), CPU),
    "element to cpu": (lambda: assign(ones(CPU, 2), 0, ones(1)), CPU),
    "copy_": (lambda: ones(0, 2).copy_(ones(1, 2)), GPU0),
    "fill_": (lambda: ones(1, 2).fill_(ones(CPU)), GPU1),
    "masked_fill": (lambda: ones(1, 2).masked_fill(ones(1, 2) > 0, ones(CPU)), GPU1),
    "view_as": (lambda: ones(CPU, 2).view_as(ones(1, 2)), CPU),
    "expand_as": (lambda: ones(1, 1).expand_as(ones(0, 2)), GPU1),
    "reshape_as": (lambda: ones(CPU, 2, 2).T.reshape_as(ones(1, 4)), CPU),
    "size from a tensor": (lambda: ones(1, 2).new_zeros(index(CPU) + 2), GPU1),
    "cpu size from a gpu": (lambda: ones(CPU, 2).repeat(index(1) + 2), CPU),
    "padding from a tensor": (lambda: F.pad(ones(1, 2), (0, index(CPU) + 2)), GPU1),
    "classes from a tensor": (lambda: F.one_hot(index(1, 2), index(CPU) + 2), GPU1),
    "alpha": (lambda: ones(1, 2).add(ones(1, 2), alpha=ones(0)), GPU1),
    "foreach": (lambda: torch._foreach_mul([ones(0, 2), ones(1, 2)], 2)[1], GPU1),
    "ctc lengths": (lambda: F.ctc_loss(
        ones(1, 3, 1, 2).log_softmax(2), index(1, 1, 1) + 1, index(CPU, 1) + 3, index(CPU, 1) + 1),
        GPU1),
}
# fmt: on


@pytest.mark.parametrize(("mix", "message"), REFUSED.values(), ids=REFUSED)
def test_refused(mix, message):
    with raises(RuntimeError, message):
        mix()


@pytest.mark.parametrize(("mix", "device"), ALLOWED.values(), ids=ALLOWED)
def test_allowed(mix, device):
    assert mix().device == device


def test_a_refused_call_changes_nothing():
    host, x = ones(CPU, 2), ones(0, 2)
    with raises(RuntimeError, SAME):
        host += x
    assert host.tolist() == [1, 1] and (host.device, x.device) == (CPU, GPU0)
