"""Sharing the cores between replicas must not keep them from running at the same time."""

import threading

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
