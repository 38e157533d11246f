"""Each forum failure shows its thread's symptom, under the DataParallel that torch ships."""

import inspect
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import dp_lessons
from dp_lessons.lessons.keyerror_on_replicate import ForumNet
from dp_lessons.lessons.lost_buffers import ForumRenorm
from dp_lessons.lessons.split_args import ForumModel
from dp_lessons.lessons.tensor_vs_parameter import ForumLinear
from dp_lessons.lessons.unmoved_attributes import ForumBlock


@pytest.fixture
def x():
    with dp_lessons.simulated_gpus(2):
        torch.manual_seed(0)
        yield torch.randn(10, 3).cuda() + 5


def test_lost_buffers(x):
    layer = ForumRenorm(3).cuda()
    nn.DataParallel(layer)(x)
    assert layer.running_mean.tolist() == [0, 0, 0]
    assert layer.running_std.tolist() == [1, 1, 1]
    assert (layer.r_max, layer.d_max) == (1, 0)
    layer(x)
    torch.testing.assert_close(layer.running_mean, 0.1 * x.mean(0))
    assert layer.r_max > 1


def test_tensor_vs_parameter(x):
    layer = ForumLinear(3, 2).cuda()
    assert layer(x).shape == (10, 2)
    with pytest.raises(AttributeError, match="'Tensor' object has no attribute 'fast'"):
        nn.DataParallel(layer)(x)


def test_keyerror_on_replicate(x):
    net = ForumNet(3).cuda()
    assert nn.DataParallel(net, [0])(x).shape == (10, 1)
    with pytest.raises(KeyError) as raised:
        nn.DataParallel(net)(x)
    assert raised.value.args[0] is net.backbone.weight
    assert raised.traceback[-1].name == "replicate"


def test_unmoved_attributes(x):
    assert ForumBlock(3, 4)(x.cpu()).shape == (10, 4)
    with pytest.raises(RuntimeError, match=r"on the same device, but got mat2 is on cpu"):
        nn.DataParallel(ForumBlock(3, 4)).cuda()(x)


def test_split_args(x):
    model, params = ForumModel().cuda(), [torch.randn(4, 3).cuda(), torch.randn(4).cuda()]
    assert model(x, params).shape == (10, 4)
    assert nn.DataParallel(model)(x, params).shape == (10, 2)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("data_parallel", ["DataParallel.forward", "DataParallel.__init__", "replicate", "gather"]),
        ("data_parallel", ["DataParallel.scatter", "scatter_kwargs", "parallel_apply"]),
        ("data_parallel", ["DataParallel.replicate", "DataParallel.parallel_apply"]),
        ("scatter_gather", ["scatter", "Scatter.forward", "Gather.forward", "Gather.backward"]),
        ("_functions", ["Broadcast.forward", "Broadcast.backward", "ReduceAddCoalesced.forward"]),
        ("comm", ["scatter", "gather", "broadcast_coalesced", "reduce_add_coalesced"]),
    ],
)
def test_dataparallel_is_the_shipped_one(x, module, names):
    for name in names:
        function = sys.modules[f"torch.nn.parallel.{module}"]
        for part in name.split("."):
            function = getattr(function, part)
        assert (
            Path(function.__code__.co_filename).parent == Path(inspect.getfile(nn.parallel)).parent
        )


@pytest.mark.parametrize(
    ("make", "extra", "lesson", "named"),
    [
        (lambda: ForumBlock(3, 4), (), "01", ["scaling"]),
        (lambda: ForumRenorm(3), (), "02", ["running_mean", "running_std", "r_max", "d_max"]),
        (lambda: ForumNet(3), (), "03", ["backbone.weight"]),
        (ForumModel, ([torch.ones(4, 3), torch.ones(4)],), "04", ["params[0]"]),
        (lambda: ForumLinear(3, 2), (), "05", ["fast"]),
    ],
)
def test_diagnose_sends_each_to_its_lesson(make, extra, lesson, named):
    diagnosis = dp_lessons.diagnose(make(), (torch.randn(10, 3), *extra))
    assert not diagnosis.ok
    paths = " ".join(f.path for f in diagnosis.findings if f.lesson.startswith(lesson))
    assert [name for name in named if name not in paths] == []
