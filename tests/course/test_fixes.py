"""The importable fixes, in uses beyond their exercises."""

import collections
import copy

import pytest
import torch
from torch import nn

import dp_lessons
from dp_lessons import fixes
from dp_lessons.lessons.lost_buffers import ForumRenorm


@pytest.fixture(autouse=True)
def gpus():
    with dp_lessons.simulated_gpus(3):
        torch.manual_seed(0)
        yield


def test_batch_renorm_on_images_matches_the_unwrapped_original_on_the_first_shard():
    ours, original = fixes.BatchRenorm(4, rate=0.2).cuda(), ForumRenorm(4, rate=0.1).cuda()
    for _ in range(4):
        x = torch.randn(6, 4, 5, 5).cuda() * 2 + 1
        torch.testing.assert_close(nn.DataParallel(ours)(x)[:2], original(x[:2]))
    torch.testing.assert_close(ours.running_std, original.running_std)
    assert float(ours.r_max) == pytest.approx(original.r_max)


def test_batch_renorm_keeps_float32_statistics_under_autocast():
    model = nn.Sequential(nn.Linear(3, 4), fixes.BatchRenorm(4)).cuda()
    with torch.autocast("cuda"):
        nn.DataParallel(model)(torch.randn(9, 3).cuda())
    assert model[1].running_mean.dtype == torch.float32
    assert model[1].running_mean.any()


def test_whole_carries_named_tuples_and_second_derivatives():
    Pair = collections.namedtuple("Pair", "weight power")

    class Power(nn.Module):
        def forward(self, x, whole):
            pair = whole.to(x.device)
            return (x @ pair.weight) ** pair.power

    x = torch.randn(5, 2, dtype=torch.float64).cuda()
    weight = torch.randn(2, 3, dtype=torch.float64, device="cuda", requires_grad=True)
    wrapped = nn.DataParallel(Power())
    assert torch.autograd.gradgradcheck(lambda w: wrapped(x, fixes.Whole(Pair(w, 3))), weight)


def test_maml_gradient_matches_finite_differences_with_a_frozen_layer():
    model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)).double().cuda()
    model[2].requires_grad_(False)
    support, query = torch.randn(2, 2, 7, 1, dtype=torch.float64).cuda()
    fixes.maml_loss(model, support, query, 0.3).backward()
    losses = []
    for nudge in (1e-6, -1e-6):
        twin = copy.deepcopy(model)
        twin[0].bias.data[0] += nudge
        losses.append(fixes.maml_loss(twin, support, query, 0.3).item())
    assert model[0].bias.grad[0].item() == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-5)
    assert len(fixes.trainable_parameters(nn.DataParallel(model))) == 2


def test_load_weights_copes_with_a_child_named_module():
    source, model = (nn.ModuleDict({"module": nn.Linear(2, 2)}) for _ in range(2))
    for checkpoint in (source.state_dict(), nn.DataParallel(source).state_dict()):
        model["module"].reset_parameters()
        fixes.load_weights(model, checkpoint)
        assert torch.equal(model["module"].weight, source["module"].weight)
