"""The ways in which a sound module goes wrong under DataParallel, each with its real symptom."""

import dataclasses
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.conformance.helpers import GPU1, Calls, assert_same, ones, raises

ACROSS = "in replica 1 on device 1", "Expected all tensors to be on the same device"


def wrapped(body, **attributes):
    return nn.DataParallel(Calls(body, **{"layer": nn.Linear(2, 2), **attributes}).cuda())


def rows(count=4):
    return torch.arange(2.0 * count, device=0).view(count, 2)


def test_only_in_place_writes_of_the_first_replica_survive():
    def forward(self, x):
        self.kept += x.sum()
        self.rebound = self.rebound + x.sum()
        self.note = x
        return x

    model = wrapped(forward, kept=nn.Buffer(ones(0)), rebound=nn.Buffer(ones(0)), note=None)
    model(rows())
    assert (model.module.kept, model.module.rebound, model.module.note) == (7, 1, None)


def test_batch_norm_sees_one_shard():
    norm, x = nn.BatchNorm1d(2, momentum=1.0).cuda(), rows()
    output = nn.DataParallel(norm)(x)
    assert_same(output[:2], output[2:])
    assert_same(norm.running_mean, x[:2].mean(0))
    assert norm.num_batches_tracked == 1


def test_a_replicas_weights_are_plain_tensors_without_attributes():
    model = wrapped(lambda self, x: x @ self.layer.weight.fast)
    model.module.layer.weight.fast = ones(0, 2, 2)
    with raises(AttributeError, "replica 0", "'Tensor' object has no attribute 'fast'"):
        model(rows())
    with torch.no_grad(), raises(AttributeError, "replica 1"):
        model(rows())


def test_a_replica_lists_no_parameters():
    with raises(StopIteration, "Caught StopIteration in replica 0 on device 0"):
        wrapped(lambda self, x: x.to(next(self.parameters()).dtype))(rows())


def test_replicate_needs_parameters_to_list_them_all():
    class HidesFrozen(nn.Linear):
        def parameters(self, recurse=True):
            return (p for p in super().parameters(recurse) if p.requires_grad)

    layer = HidesFrozen(2, 2).cuda()
    layer.bias.requires_grad_(False)
    with pytest.raises(KeyError):
        nn.DataParallel(layer)(rows())


def test_a_tensor_in_a_plain_attribute_is_not_moved():
    with raises(RuntimeError, "in replica 0", "found at least two devices, cuda:0 and cpu"):
        wrapped(lambda self, x: x * self.gain, gain=torch.ones(2))(rows())


def test_a_stored_method_runs_on_the_original():
    model = wrapped(lambda self, x: self.stored(x))
    model.module.stored = model.module.layer.forward
    with raises(RuntimeError, *ACROSS, "mat1 is on cuda:1"):
        model(rows())


def test_a_remembered_device_is_wrong_and_the_current_one_is_right():
    with raises(RuntimeError, *ACROSS, "cuda:1 and cuda:0"):
        wrapped(lambda self, x: x + torch.ones(2).to("cuda:0"))(rows())
    assert_same(wrapped(lambda self, x: x + torch.ones(2).cuda())(rows()), rows() + 1)


def test_weights_passed_as_arguments_are_split():
    model = wrapped(lambda self, x, weight: nn.functional.linear(x, weight))
    assert model(rows(10), rows(4)).shape == (10, 2)


def test_a_dataclass_is_not_split_and_a_named_tuple_is():
    model = wrapped(lambda self, batch: self.layer(batch.x))
    with raises(RuntimeError, *ACROSS):
        model(dataclasses.make_dataclass("Batch", ["x"])(rows()))
    assert model(namedtuple("Batch", ["x"])(rows())).shape == (4, 2)


def test_a_keyword_on_a_short_batch_calls_a_replica_with_nothing():
    model = wrapped(lambda self, x, gain: x * gain)
    with raises(TypeError, "in replica 1", "missing 1 required positional argument: 'x'"):
        model(rows(1), gain=2.0)
    assert_same(model(rows(1), 2.0), rows(1) * 2)


def test_a_hook_sees_shards():
    model, seen = wrapped(lambda self, x: self.layer(x)), {}
    model.module.layer.register_forward_hook(lambda _, x, y: seen.update({y.device: x[0]}))
    model(rows())
    assert len(seen) == 2
    assert_same(seen[GPU1], rows()[2:])


def test_gathered_outputs_no_longer_depend_on_each_other():
    hidden, output = wrapped(lambda self, x: (h := self.layer(x), h.tanh()))(rows())
    with raises(RuntimeError, "appears to not have been used in the graph"):
        torch.autograd.grad(output.sum(), hidden)


def test_a_scalar_comes_back_as_a_vector_of_unevenly_weighted_means():
    x = rows(5).requires_grad_()
    with pytest.warns(UserWarning, match="all input tensors were scalars"):
        means = wrapped(lambda self, x: x.mean())(x)
    assert means.tolist() == [2.5, 7.5] and means.mean() != x.mean()
    with raises(RuntimeError, "grad can be implicitly created only for scalar outputs"):
        means.backward()


def test_an_unused_parameter_gets_zeros_and_so_decays():
    model = wrapped(lambda self, x: self.layer(x), spare=nn.Parameter(torch.ones(1)))
    model(rows()).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.25).step()
    assert (model.module.spare.grad, model.module.spare) == (0, 0.75)


def test_lengths_are_moved_and_each_shard_is_padded_to_its_own():
    def repad(x, lengths, **options):
        return pad_packed_sequence(pack_padded_sequence(x, lengths, True), True, **options)[0]

    x, lengths = ones(0, 4, 5, 1), torch.tensor([5, 4, 2, 1])
    with raises(RuntimeError, "in replica 0", "1D CPU int64 tensor, but got 1D cuda:0 Long tensor"):
        wrapped(lambda self, x, n: repad(x, n))(x, lengths)
    with raises(RuntimeError, "index 1 has invalid shape [2, 2, 1], but expected [2, 5, 1]"):
        wrapped(lambda self, x, n: repad(x, n.cpu()))(x, lengths)
    assert wrapped(lambda self, x, n: repad(x, n.cpu(), total_length=5))(x, lengths).sum() == 12


def test_recurrent_state_is_cut_by_layer():
    gru = nn.DataParallel(nn.GRU(1, 3, num_layers=2, batch_first=True).cuda())
    with raises(RuntimeError, "in replica 0", "Expected hidden size (2, 2, 3), got [1, 4, 3]"):
        gru(ones(0, 4, 5, 1), ones(0, 2, 4, 3))


def test_the_wrapper_hides_attributes_and_prefixes_keys():
    model = nn.DataParallel(nn.Linear(2, 2).cuda())
    with raises(AttributeError, "'DataParallel' object has no attribute 'reset_parameters'"):
        model.reset_parameters()
    with raises(RuntimeError, "Missing key(s)", "Unexpected key(s)", '"module.weight"'):
        nn.Linear(2, 2).load_state_dict(model.state_dict())
