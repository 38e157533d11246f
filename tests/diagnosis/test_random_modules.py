"""Modules composed at random: `diagnose` is never ok where an actual call differs beyond notes."""

import random

import pytest
import torch
from torch import nn

from dp_lessons import diagnose
from tests.diagnosis import sound
from tests.diagnosis.building import Net, notes, rows
from tests.seeds import each_seed
from tools.actual_call import differences


def counts(self, x):
    self.count += 1
    return self.fc(x)


def rebinds(self, x):
    self.seen = self.seen + 1
    return self.fc(x)


def totals(self, x):
    self.total += x.detach().sum(0)
    return self.fc(x)


def logs(self, x):
    self.log.append(1)
    return self.fc(x)


def penalised(self, x):
    weights = self.parameters()
    return self.fc(x) + sum(weight.square().sum() for weight in weights)


def gradient_normalised(self, x):
    (y := self.fc(x)).register_hook(lambda gradient: gradient / gradient.norm())
    return y


SOUND = [
    lambda: nn.Linear(3, 3),
    nn.Tanh,
    lambda: nn.LayerNorm(3),
    lambda: nn.BatchNorm1d(3),
    lambda: nn.Dropout(0.2),
    lambda: Net(lambda self, x: x + self.fc(x)),
    lambda: Net(sound.counts_steps, {"steps": torch.tensor(0)}),
    lambda: Net(sound.moving_average, {"average": torch.zeros(3)}),
    lambda: Net(sound.constant_on_first_use, scale=None),
    lambda: Net(sound.standardised_weights),
]
FAULTY = [
    lambda: Net(lambda self, x: self.fc(x) - x.mean(0)),
    lambda: Net(lambda self, x: self.fc(x) + x.roll(1, 0)),
    lambda: Net(lambda self, x: self.fc(x) + x / len(x)),
    lambda: Net(lambda self, x: self.fc(x) + torch.ones(3, device="cuda:0")),
    lambda: Net(lambda self, x: x),
    lambda: Net(counts, count=0),
    lambda: Net(rebinds, {"seen": torch.zeros(1)}),
    lambda: Net(totals, {"total": torch.zeros(3)}),
    lambda: Net(logs, log=[]),
    lambda: Net(penalised),
    lambda: Net(gradient_normalised),
]
ENDINGS = [
    *[lambda y: y, lambda y: (y, y.argmax(1)), lambda y: {"y": [y], "none": None}] * 3,
    *(lambda y: y.mean(), lambda y: y.sum(0), lambda y: y.T, lambda y: list(y), lambda y: (y, "a")),
]


@each_seed(80)
@pytest.mark.slow
def test_ok_only_where_an_actual_call_agrees(seed):
    dice = random.Random(seed)
    faulty = dice.sample(FAULTY, dice.choice([0, 0, 1, 1, 2]))
    parts = dice.sample([*dice.choices(SOUND, k=3), *faulty], k=3 + len(faulty))
    ending = dice.choice(ENDINGS)

    def build():
        body = nn.Sequential(*(make() for make in parts))
        return Net(lambda self, x: ending(self.body(self.fc(x))), body=body), (rows(),), {}

    actual = differences(build)
    torch.manual_seed(0)
    diagnosis = diagnose(*build())
    if "batch-statistics" in notes(diagnosis):
        actual -= {"values", "gradients", "state"}
    if "first-shard-state" in notes(diagnosis):
        actual -= {"state"}
    assert not (actual and diagnosis.ok), (actual, diagnosis)
    # Notes hide numbers from the actual call, but not from the diagnosis.
    assert diagnosis.ok == (not faulty and ending in ENDINGS[:3]), diagnosis
