"""The threads that DataParallel starts for its replicas."""

import threading
from types import SimpleNamespace

import torch
from torch import nn

import dp_lessons


def test_replicas_can_wait_for_each_other_after_brief_calls_and_after_long_ones():
    barrier = threading.Barrier(3, timeout=60)

    class Meets(nn.Module):
        def forward(self, x):
            return x * barrier.wait()

    with dp_lessons.simulated_gpus(3):
        x = torch.ones(3, device="cuda")
        nn.DataParallel(nn.Identity())(x)
        for _ in range(3):
            assert sorted(nn.DataParallel(Meets())(x).tolist()) == [0, 1, 2]


def test_the_caller_uses_the_autograd_engine_before_any_replica_can(monkeypatch):
    """In a fork, two replicas that both make its first use crash the process."""
    events = []
    engine = SimpleNamespace(is_checkpoint_valid=lambda: events.append(threading.current_thread()))
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda *_: events.append("replica"))
    with dp_lessons.simulated_gpus(2):
        monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", engine)
        nn.DataParallel(layer)(torch.ones(2, device="cuda"))
    assert events[0] is threading.current_thread() and events.count("replica") == 2
