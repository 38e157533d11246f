"""Modules with faults in their arguments or results. Each function gives a call and its faults."""

import dataclasses
from collections import UserDict, defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

from tests.diagnosis.building import Net, rows
from tests.tracing.forum import BatchRenorm


@dataclass(frozen=True, slots=True)
class Box:
    data: torch.Tensor


def attention_mask():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(6)
    return layer, (rows(4, 6, 4), mask), {("split-argument", "src_mask")}


def weights_with_as_many_rows_as_the_batch():
    net = Net(lambda self, x, w, b: F.linear(self.fc(x), w, b))
    expected = {("split-argument", "more[0]"), ("split-argument", "more[1]")}
    return net, (rows(), rows(), torch.randn(8)), expected


def adjacency():
    net = Net(lambda self, x, edges: edges @ self.fc((edges @ x).relu()))
    return net, (rows(), torch.rand(8, 8)), {("split-argument", "more[0]")}


def adjacency_used_once():
    net = Net(lambda self, x, edges: edges @ self.fc(x))
    return net, (rows(), torch.rand(8, 8)), {("split-argument", "more[0]")}


def class_weights():
    net = Net(lambda self, x, y, w: F.cross_entropy(self.fc(x), y, w, reduction="none"))
    return net, (rows(), torch.arange(8) % 3, torch.rand(3)), {("split-argument", "more[1]")}


def one_row_to_broadcast():
    net = Net(lambda self, x, shift: self.fc(x) + shift)
    return net, (rows(), rows(1)), {("split-argument", "more[0]")}


def weights_stacked_for_two_gpus():
    net = Net(lambda self, x, w: self.fc(x) @ w[0])
    return net, (rows(), rows(3).repeat(2, 1, 1)), {("split-argument", "more[0]")}


def temperature():
    net = Net(lambda self, x, t: self.fc(x) / t)
    return net, (rows(), torch.tensor(0.5)), {("scalar-argument", "more[0]")}


def lstm_state():
    net = Net(lambda self, x, state: self.lstm(self.fc(x), state)[0])
    net.lstm = nn.LSTM(3, 5, batch_first=True)
    state = (torch.randn(1, 4, 5), torch.randn(1, 4, 5))
    return net, (rows(4, 2, 3), state), {("batch-axis", f"more[0][{n}]") for n in (0, 1)}


def time_first():
    return nn.GRU(3, 5), (rows(6, 4, 3),), {("batch-axis", "input")}


def time_first_with_as_many_steps_as_samples():
    return nn.TransformerEncoderLayer(4, 2, 8), (rows(4, 4, 4),), {("batch-axis", "src")}


def final_state_returned():
    return nn.GRU(3, 5, batch_first=True), (rows(4, 2, 3),), {("output-batch-axis", "output[1]")}


def list_of_strings():
    def run(self, x, names):
        return torch.stack([row * len(name) for row, name in zip(self.fc(x), names, strict=False)])

    return Net(run), (rows(4), ["a", "bb", "ccc", "dddd"]), {("unsplit-argument", "more[0]")}


def list_of_samples():
    net = Net(lambda self, x: torch.stack([self.fc(sample).mean(0) for sample in x]))
    return net, ([rows(n) for n in (4, 6, 2, 8)],), {("unsplit-argument", "x")}


def numpy_argument():
    net = Net(lambda self, x, w: self.fc(x) * x.new_tensor(w)[:, None])
    return net, (rows(), np.arange(8.0)), {("unsplit-argument", "more[0]")}


def batch_size_as_argument():
    net = Net(lambda self, x, n: self.fc(x).view(n, 3))
    return net, (rows(), 8), {("unsplit-argument", "more[0]")}


def dataclass_argument():
    return Net(lambda self, x: self.fc(x.data)), (Box(rows()),), {("unsplit-argument", "x")}


def dataclass_moved_but_not_split():
    net = Net(lambda self, x: self.fc(x.data.to(self.fc.weight.device)))
    return net, (Box(rows()),), {("unsplit-argument", "x")}


def packed_argument():
    net = Net(lambda self, x: self.gru(x)[1][0], gru=nn.GRU(3, 2))
    net.fc.requires_grad_(False)
    return net, (pack_sequence([rows(3), rows(2)]),), {("unsplit-argument", "x")}


def lengths_and_padding():
    def run(self, x, lengths):
        packed = pack_padded_sequence(self.fc(x), lengths, batch_first=True)
        return pad_packed_sequence(packed, batch_first=True)[0]

    expected = {("argument-moved", "more[0]"), ("ragged-output", "output")}
    return Net(run), (rows(4, 6, 3), torch.tensor([6, 5, 3, 2])), expected


def mean_loss():
    return Net(lambda self, x: self.fc(x).mean()), (rows(5),), {("scalar-output", "output")}


def outputs_that_are_not_tensors():
    def run(self, x):
        y = self.fc(x)
        return {"y": y, "n": y.sum().item(), "name": "y", "box": Box(y), "host": y.cpu()}

    expected = {("ungatherable-output", f"output['{key}']") for key in ("n", "name", "box")}
    return Net(run), (rows(),), expected | {("cpu-output", "output['host']")}


def distribution_returned():
    net = Net(lambda self, x: torch.distributions.Normal(self.fc(x), 1.0))
    return net, (rows(),), {("ungatherable-output", "output")}


def keys_depend_on_data():
    def run(self, x):
        return {"y": self.fc(x)} | ({"large": x[x[:, 0] > 9]} if (x > 9).any() else {})

    x = rows()
    x[0, 0] = 10
    return Net(run), (x,), {("ungatherable-output", "output")}


def parameter_returned():
    net = Net(lambda self, x: (self.fc(x), self.fc.bias.exp()))
    return net, (rows(),), {("repeated-output", "output[1]")}


def similarity_matrix():
    net = Net(lambda self, x: self.fc(x) @ self.fc(x).T)
    return net, (rows(),), {("mixes-samples", "output")}


def contrastive_loss():
    def run(self, x, y):
        labels = torch.arange(len(x), device=x.device)
        return F.cross_entropy(self.fc(x) @ y.T, labels)

    return Net(run), (rows(), rows()), {("mixes-samples", "output"), ("scalar-output", "output")}


def faint_mixing():
    net = Net(lambda self, x: self.fc(x) + 0.002 * x.mean(0))
    return net, (rows(),), {("mixes-samples", "output")}


def scaled_by_batch_size():
    return Net(lambda self, x: self.fc(x) / len(x)), (rows(),), {("shard-dependent", "output")}


def position_in_batch():
    net = Net(lambda self, x: self.fc(x) + self.slots[: len(x)], {"slots": rows(20)})
    return net, (rows(),), {("shard-dependent", "output")}


def stored_batch_size():
    net = Net(lambda self, x: self.fc(x).view(self.batch, 3), batch=8)
    return net, (rows(),), {("shard-dependent", "batch")}


def squeezed_single_row():
    return Net(lambda self, x: self.fc(x).squeeze()), (rows(3),), {("shard-too-small", "output")}


def batch_norm_of_one_row():
    return nn.Sequential(nn.BatchNorm1d(3)), (rows(3),), {("shard-too-small", "0")}


def mixing_behind_dropout_and_batch_norm():
    centre = Net(lambda self, x: self.fc(x) - x.mean(0))
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), centre, nn.Dropout())
    return net, (rows(),), {("mixes-samples", "3")}


def mixing_behind_hand_written_norm():
    net = nn.Sequential(BatchRenorm(), nn.Flatten(), nn.Softmax(dim=0))
    lost = {
        ("lost-write", f"0.{name}") for name in ("running_mean", "running_std", "r_max", "d_max")
    }
    return net, (rows(8, 3, 2, 2),), lost | {("mixes-samples", "2")}


def mixing_behind_numpy_noise():
    def run(self, x):
        return self.fc(x).softmax(0) + x.new_tensor(np.random.rand(*x.shape))

    return Net(run), (rows(),), {("mixes-samples", "output")}


def seven_faults_each_hiding_the_next():
    def run(self, x, weight):
        x = x.to(next(self.parameters()).dtype) * self.mask
        x = F.dropout(self.norm(self.first(x))) * self.fc.weight.gain
        self.steps += 1
        return F.linear(x, weight), x.sum().item()

    net = Net(run, mask=torch.ones(3), steps=0, norm=nn.BatchNorm1d(3))
    net.first, net.fc.weight.gain = net.fc.forward, 2.0
    expected = {
        ("empty-parameters", "parameters()"),
        ("unmoved-attribute", "mask"),
        ("bound-to-original", "first"),
        ("parameter-attribute", "fc.weight.gain"),
        ("lost-write", "steps"),
        ("split-argument", "more[0]"),
        ("ungatherable-output", "output[1]"),
    }
    return net, (rows(), rows(6)), expected


def split_gain_behind_a_mean_over_tokens():
    def run(self, x, labels, gain):
        return F.cross_entropy(self.fc(x * gain), labels)[None]

    net = Net(run, fc=nn.Linear(2, 3))
    args = rows(8, 2), torch.tensor([0, 1, 2, 0, 1, -100, -100, -100]), torch.tensor([4.0, 0.5])
    return net, args, {("split-argument", "more[1]"), ("scalar-output", "output")}


def mixing_in_training_only():
    net = Net(lambda self, x: self.fc(x + x.flip(0) if self.training else x), {"spare": rows()})
    return net, (rows(),), {("mixes-samples", "output")}


def mapping_that_is_not_a_dict():
    net = Net(lambda self, x: self.fc(x["a"]))
    return net, (UserDict(a=rows()),), {("unsplit-argument", "x")}


def defaultdict_argument():
    net = Net(lambda self, x: self.fc(x["a"]))
    return net, (defaultdict(list, a=rows()),), {("unsplit-argument", "x")}


def defaultdict_returned():
    net = Net(lambda self, x: defaultdict(list, a=self.fc(x)))
    return net, (rows(),), {("ungatherable-output", "output")}


def list_of_rows_returned():
    return Net(lambda self, x: list(self.fc(x))), (rows(7),), {("ungatherable-output", "output")}


def samples_returned_one_by_one():
    return Net(lambda self, x: list(self.fc(x))), (rows(8),), {("ungatherable-output", "output")}


def tracked_input_changed_in_place():
    return nn.ReLU(inplace=True), (rows().requires_grad_() * 2,), {("changed-in-place", "")}


def branch_on_being_a_parameter():
    net = Net(lambda self, x: self.fc(x) * (2 if isinstance(self.fc.weight, nn.Parameter) else 1))
    return net, (rows(),), {("unexplained", "output")}


def gradient_alone_differs():
    def run(self, x):
        y = self.fc(x)
        return y + (y - y.detach()) * len(x)

    return (
        nn.Sequential(Net(run).requires_grad_(False)),
        (rows().requires_grad_(),),
        {("unexplained", "input")},
    )


def wrong_on_one_device():
    return nn.Linear(4, 2), (rows(),), {("fails-on-one-device", "")}


def numpy_in_forward():
    net = Net(lambda self, x: self.fc(x) * float(x.exp().numpy().size > 0))
    return net, (rows(),), {("fails-on-one-device", "")}


def wrapped_twice():
    return (
        nn.DataParallel(nn.DataParallel(nn.Linear(3, 2).cuda())),
        (rows(),),
        {("wrapped-twice", "")},
    )


def a_wrapped_part_in_a_wrapped_model():
    net = nn.Sequential(nn.Linear(3, 3), nn.DataParallel(nn.Linear(3, 2))).cuda()
    return nn.DataParallel(net), (rows(),), {("wrapped-twice", "1")}


def sums_into_groups():
    def run(self, x, group):
        return x.new_zeros(5, 3).index_add(0, group, self.fc(x))

    return Net(run), (rows(12), torch.arange(12) % 5), {("mixes-samples", "output")}


def mixup_by_a_random_permutation():
    net = Net(lambda self, x: self.fc(x + x[torch.randperm(len(x), device=x.device)]))
    return net, (rows(),), {("mixes-samples", "output")}


def partners_by_row_number():
    net = Net(lambda self, x, partner: self.fc(x) * x[partner])
    return net, (rows(), torch.arange(8).flip(0)), {("whole-batch-indices", "more[0]")}


def row_numbers_that_happen_to_fit_each_shard():
    net = Net(lambda self, x, partner: self.fc(x).index_select(0, partner))
    return net, (rows(), torch.arange(8) % 3), {("whole-batch-indices", "more[0]")}


def positions_in_the_flattened_batch():
    net = Net(lambda self, x, at: self.fc(x).flatten(0, 1)[at.view(-1)])
    return (
        net,
        (rows(8, 4, 3), torch.arange(0, 32, 2).view(8, 2)),
        {("whole-batch-indices", "more[0]")},
    )


def _pass_messages(self, x, edges):
    source, target = edges
    return torch.zeros_like(x).index_add(0, target, self.fc(x)[source])


def edge_list():
    return (
        Net(_pass_messages),
        (rows(), torch.randint(8, (2, 13))),
        {("whole-batch-indices", "more[0]")},
    )


class Graphs:
    def __init__(self):
        self.x, self.edges = rows(10), torch.randint(10, (2, 13))

    def on(self, device):
        return self.x.to(device), self.edges.to(device)


def graph_batch():
    net = Net(lambda self, graphs: _pass_messages(self, graphs.x, graphs.edges))
    return net, (Graphs(),), {("unsplit-argument", "x")}


def graph_batch_moved_in_forward():
    net = Net(lambda self, graphs: _pass_messages(self, *graphs.on(self.fc.weight.device)))
    return net, (Graphs(),), {("unsplit-argument", "x")}


def images_in_and_records_out():
    net = Net(lambda self, images: [{"y": y} for y in self.fc(torch.stack(images).mT)])
    expected = {("unsplit-argument", "x"), ("ungatherable-output", "output")}
    return net, ([rows(3, 5) for _ in range(8)],), expected


@dataclasses.dataclass
class Sample(dict):
    value: torch.Tensor

    def __post_init__(self):
        self["value"] = self.value


def a_dataclass_that_is_also_a_dict():
    net = Net(lambda self, x: Sample(self.fc(x)))
    return net, (rows(),), {("ungatherable-output", "output['value']")}


def parameters_listed_on_one_line_and_used_on_another():
    def run(self, x):
        weights = self.parameters()
        return self.fc(x) + sum(w.sum() for w in weights)

    return Net(run), (rows(),), {("empty-parameters", "parameters()")}


def graph_batch_beside_a_tensor_for_each_graph():
    def run(self, u, graphs):
        x, owners = graphs.on(u.device)
        return self.fc(torch.zeros_like(u).index_add(0, owners, x)) + u

    graphs = Graphs()
    graphs.x, graphs.edges = rows(16), torch.arange(16) // 2
    return Net(run), (rows(), graphs), {("unsplit-argument", "more[0]")}


def boxes_whose_first_column_is_a_row_number():
    boxes = torch.cat([torch.tensor([7.0, 0, 3, 5, 1, 6, 2, 4])[:, None], rows()], 1)
    net = Net(lambda self, x, boxes: self.fc(x)[boxes[:, 0].long()] * boxes[:, 1:])
    return net, (rows(), boxes), {("whole-batch-indices", "more[0]")}


def offsets_of_bags():
    net = Net(lambda self, words, offsets: self.bag(words, offsets), bag=nn.EmbeddingBag(20, 3))
    offsets = torch.tensor([0, 2, 3, 7, 9, 10, 12, 15])
    return net, (torch.arange(18), offsets), {("whole-batch-indices", "more[0]")}


def mixup_with_partners_from_numpy():
    def run(self, x):
        return self.fc(x + x[np.random.permutation(len(x))])

    return Net(run), (rows(16),), {("mixes-samples", "output")}


def a_wrapped_part_that_fails_on_its_second_call():
    def inner(self, x, normalise):
        return self.fc(x) / (x.norm() if normalise else 1)

    def run(self, x):
        return self.part(x, False) + self.part(x, True)

    net = Net(run, part=nn.DataParallel(Net(inner)))
    return net, (rows(),), {("mixes-samples", "part.module.output")}


def a_wrapped_part_that_its_owner_switches():
    def run(self, x):
        self.part.module.centre = True
        result = self.part(x)
        self.part.module.centre = False
        return result

    part = Net(lambda self, x: self.fc(x - x.mean(0) * self.centre), centre=False)
    return Net(run, part=nn.DataParallel(part)), (rows(),), {("unexplained", "output")}


def a_copy_of_the_first_weights():
    def run(self, x):
        if self.first is None:
            self.first = self.fc.weight.detach().clone()
        return self.fc(x) + x @ self.first

    return Net(run, first=None), (rows(),), {("lost-write", "first")}
