"""What a trace records, and that recording changes nothing."""

import dataclasses
import pickle

import pytest
import torch
from torch import nn

import dp_lessons
from dp_lessons import simulated_gpus, trace
from tests.diagnosis import faulty_calls, faulty_state
from tests.diagnosis.building import Net, rows
from tests.tracing import forum


@pytest.fixture(autouse=True)
def four_gpus():
    with simulated_gpus(4):
        torch.manual_seed(0)
        yield


def traced(module, args, gpus=2, **kwargs):
    return trace(nn.DataParallel(module.cuda(), range(gpus)), *args, **kwargs)


def by_path(records):
    return {record.path: record for record in records}


def shapes(values):
    return [value and value.shape for value in values]


def test_arguments_are_split_or_shared():
    result = traced(Net(lambda self, x, more: x), (rows(5), {"y": rows(5), "name": "a"}), gpus=4)
    arguments = by_path(result.arguments)
    assert shapes(arguments["x"].received) == [(2, 3), (2, 3), (1, 3)]
    assert arguments["more[0]['y']"].fate == "split"
    assert arguments["more[0]['name']"].fate == "shared"
    assert (result.replicas, result.marks, result.error) == (3, (), None)


def test_dropped_rows_are_counted():
    module, (_, weights) = forum.split_args()
    result = traced(module, (rows(12), weights), gpus=3)
    assert result.output.shape == (8, 2)
    assert by_path(result.arguments)["x"].dropped_rows == 4
    assert [mark.path for mark in result.marks] == ["x", "weights[0]", "weights[1]"]
    assert "!! dropped" in str(result)
    assert "slice [8:12]" in str(result)


def test_members_are_shared_copied_or_left_behind():
    members = by_path(traced(*forum.unmoved_attributes()).members)
    assert [(held.fate, held.device) for held in members["0.linear.weight"].held] == [
        ("shared", "cuda:0"),
        ("copied", "cuda:1"),
    ]
    assert [(held.fate, held.device) for held in members["0.scaling"].held] == [
        ("left behind", "cpu")
    ] * 2


def test_each_sort_of_write_and_whether_it_survives():
    def run(self, x):
        self.rebound = self.rebound + 1
        self.in_place.add_(x.sum())
        self.by_data.data = self.by_data + 1
        self.number += 1
        self.log.append(1)
        return x

    buffers = {name: torch.zeros(1) for name in ("rebound", "in_place", "by_data", "untouched")}
    x = torch.tensor([[1.0], [5.0]])
    writes = by_path(traced(Net(run, buffers, number=0, log=[]), (x,)).writes)
    assert {path: (write.how, write.survived) for path, write in writes.items()} == {
        "rebound": ("assigned", False),
        "in_place": ("in place", True),
        "by_data": ("in place", True),
        "number": ("assigned", False),
        "log": ("shared", True),
    }
    assert [value.text for value in writes["in_place"].written] == ["[1]", "[5]"]
    assert writes["in_place"].after.text == "[1]"


@pytest.mark.filterwarnings("ignore:Was asked to gather")
@pytest.mark.parametrize(
    ("build", "stage", "path", "error"),
    [
        (forum.unmoved_attributes, "replicate", "0.scaling", RuntimeError),
        (forum.lost_buffers, "apply", "r_max", None),
        (forum.keyerror_on_replicate, "replicate", "stack.0.weight", KeyError),
        (forum.split_args, "scatter", "weights[0]", None),
        (forum.tensor_vs_parameter, "replicate", "weight.fast", AttributeError),
        (faulty_state.closure, "replicate", "step", RuntimeError),
        (faulty_state.list_of_unregistered_layers, "replicate", "blocks[0].weight", RuntimeError),
        (faulty_state.history, "apply", "history", None),
        (faulty_calls.dataclass_argument, "scatter", "x", RuntimeError),
        (faulty_calls.temperature, "scatter", "more[0]", RuntimeError),
        (faulty_calls.mean_loss, "gather", "output", None),
        (faulty_calls.distribution_returned, "gather", "output", TypeError),
    ],
)
def test_fault_is_marked_and_exception_kept(build, stage, path, error):
    result = traced(*build()[:2])
    assert (stage, path) in [(mark.stage, mark.path) for mark in result.marks]
    assert type(result.error) is (error or type(None))
    assert f"\n  {path}" in str(result)


def test_failure_has_each_replica_and_the_users_line():
    result = traced(*forum.tensor_vs_parameter())
    assert [failure.replica for failure in result.failures] == [0, 1]
    assert result.failures[0].message == "'Tensor' object has no attribute 'fast'"
    assert "self.weight.fast" in result.failures[0].site.code
    assert "Caught AttributeError in replica 0" in str(result.error)
    assert (result.outputs, result.output) == ((), None)


@pytest.mark.parametrize(
    ("key", "marked"),
    [(lambda x: x.device, False), (lambda x: x.device.index, False), (lambda x: "last", True)],
)
def test_a_shared_dict_is_a_fault_unless_keyed_by_device(key, marked):
    def run(self, x):
        self.seen[key(x)] = x
        return x

    module = Net(run, seen={})
    for _ in range(2):  # the second call finds the keys there
        assert bool(traced(module, (rows(),)).marks) is marked


def test_nan_is_marked_on_its_replica():
    (mark,) = traced(Net(lambda self, x: x.sqrt()), (torch.tensor([1.0, -1.0]),)).marks
    assert (mark.path, mark.replicas) == ("output", (1,))


def test_module_on_the_wrong_device_is_marked():
    result = trace(nn.DataParallel(nn.Linear(3, 2)), rows())
    assert "weight is on cpu" in result.marks[0].text
    assert result.failures[0].site is None


@pytest.mark.parametrize("stray", [None, torch.ones(1)])
def test_tracing_changes_nothing(stray):
    def step(call):
        torch.manual_seed(1)
        net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        net.stray = stray
        wrapped = nn.DataParallel(net.cuda())
        attributes = set(vars(wrapped))
        output = call(wrapped, rows(12))
        output.square().sum().backward()
        assert set(vars(wrapped)) == attributes
        return output, net[0].weight.grad, net.state_dict(), torch.rand(2, device="cuda:1")

    plain = step(lambda wrapped, x: wrapped(x))
    torch.testing.assert_close(step(lambda w, x: trace(w, x).output), plain, rtol=0, atol=0)


def test_a_subclass_keeps_its_own_stages():
    class Summing(nn.DataParallel):
        def gather(self, outputs, output_device):
            return sum(outputs)

    result = trace(Summing(Net(lambda self, x: len(x)).cuda()), rows(7))
    assert (result.output, result.marks) == (7, ())


def test_any_keyword_reaches_forward():
    result = traced(Net(lambda self, x, wrapped: x * wrapped), (rows(),), wrapped=0)
    assert not result.output.any()


def test_one_gpu_has_no_replicas_and_keeps_its_writes():
    result = traced(*forum.lost_buffers(), gpus=1)
    assert (result.replicas, result.marks) == (0, ())
    assert by_path(result.writes)["r_max"].survived


def test_the_record_is_plain_data():
    result = dataclasses.replace(traced(*forum.lost_buffers()), output=None)
    stored = pickle.dumps(result)
    assert b"torch" not in stored
    assert pickle.loads(stored) == result


def test_a_bare_module_is_refused():
    with pytest.raises(TypeError, match=r"needs an nn\.DataParallel, not Linear"):
        trace(nn.Linear(3, 2), rows())


def test_a_write_that_keeps_every_rows_sum_is_seen_in_a_large_buffer():
    class Rolls(nn.Module):
        def forward(self, x):
            self.table.copy_(self.table.roll(1, 1))
            return x

    with dp_lessons.simulated_gpus(2):
        (net := Rolls()).register_buffer("table", torch.eye(200, device="cuda"))
        (write,) = dp_lessons.trace(nn.DataParallel(net), torch.ones(4).cuda()).writes
    assert (write.path, write.how) == ("table", "in place")
