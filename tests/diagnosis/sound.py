"""Modules that DataParallel treats well: a name, and a function that gives the module and args."""

import random
import threading
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from benchmarks.diagnosis import resnet
from tests.diagnosis.building import Net, rows
from tests.tracing.forum import BatchRenorm


class InPlaceRenorm(BatchRenorm):
    def update(self, mean, std, rows):
        self.running_mean.lerp_(mean, 0.1)
        self.running_std.data = self.running_std.lerp(std, 0.1)


class Constant(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self):
        return self.weight + self.bias


class Whole:
    def __init__(self, tensor):
        self.tensor = tensor


def tied():
    net = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    net[1].weight = net[0].weight
    return net, tokens()


def tokens():
    return torch.randint(9, (8, 3))


def images():
    return rows(8, 3, 4, 4)


def first_output(layer):
    return Net(lambda self, x: self.layer(self.fc(x))[0], layer=layer)


def transformer():
    return nn.Transformer(8, 2, 1, 1, 16, batch_first=True), rows(4, 5, 8), rows(4, 3, 8)


def encoder_for_inference():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.arange(5) >= torch.tensor([[5], [4], [3], [2]])
    return nn.TransformerEncoder(layer, 2).eval(), rows(4, 5, 8), None, padding


def per_device_cache(self, x):
    if x.device not in self.cache:
        self.cache[x.device] = torch.arange(3.0, device=x.device)
    return self.fc(x) + self.cache[x.device]


def kept_by_device(self, x):
    self.seen[x.device].append(self.fc(x))
    return self.seen[x.device][-1]


def remembers_shape(self, x):
    self.size, self.where = len(x), x.device
    return self.fc(x).view(self.size, 3).to(self.where)


def moving_average(self, x):
    self.average.lerp_(x.mean(0), 0.1)
    return self.fc(x)


def counts_steps(self, x):
    self.steps += 1
    return self.fc(x)


def locked(self, x):
    with self.lock:
        return self.fc(x)


def redraws(self, x):
    while (draw := torch.rand((), device=x.device)) > 0.5:
        pass
    return self.fc(x) * draw


def functional(self, x):
    weights = {"weight": self.fc.weight * 2, "bias": self.fc.bias}
    return torch.func.functional_call(self.fc, weights, (x,))


def checkpointed(reentrant):
    block = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout())
    net = Net(lambda self, x: checkpoint(self.block, self.fc(x), use_reentrant=reentrant))
    net.block = block
    return net, rows()


def cancelling():
    """Its output is the small difference of two large numbers, so rounding shows."""
    net = nn.Sequential(nn.Linear(300, 300), nn.LayerNorm(300))
    nn.init.constant_(net[0].bias, 3000)
    return net, rows(7, 300)


def with_parameters(holder, pick):
    return Net(lambda self, x: self.fc(x) * pick(self.held), held=holder), rows()


def constant_on_first_use(self, x):
    if self.scale is None:
        self.scale = torch.arange(x.size(1), device=x.device) / 2
    return self.fc(x) * self.scale


def masked_by_numpy(self, x):
    y = self.fc(x)
    y[torch.tensor(np.random.rand(*x.shape[:2]) < 0.3, device=x.device)] = 0
    return y


def standardised_weights(self, x):
    weight = F.batch_norm(self.fc.weight[None], None, None, training=True, momentum=0.0)[0]
    return F.linear(x, weight, self.fc.bias)


def head_for_training(self, x):
    return self.fc(x) + (self.head(x) if self.training else 0)


class Pairs:
    """Gather can rebuild this, since it is iterable and is made from an iterable."""

    def __init__(self, items):
        self.items = list(items)

    def __iter__(self):
        return iter(self.items)


SOUND = {
    "a constant cached on first use": lambda: (Net(constant_on_first_use, scale=None), rows()),
    "masked by numpy": lambda: (Net(masked_by_numpy), rows(8, 10, 3)),
    "standardised weights": lambda: (Net(standardised_weights), rows()),
    "a head for training": lambda: (Net(head_for_training, head=nn.Linear(3, 3)).eval(), rows()),
    "an iterable object": lambda: (Net(lambda self, x: Pairs([self.fc(x), x])), rows()),
    "indices within each row": lambda: (
        Net(lambda s, x, i: s.fc(x).gather(1, i)),
        rows(),
        tokens() % 3,
    ),
    "linear": lambda: (nn.Linear(3, 2), rows(5)),
    "one row": lambda: (nn.Linear(3, 2), rows(1)),
    "no parameters": lambda: (nn.ReLU(inplace=True), rows()),
    "bilinear": lambda: (nn.Bilinear(3, 3, 2), rows(), rows()),
    "conv": lambda: (nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.PReLU()), images()),
    "transposed conv": lambda: (nn.ConvTranspose2d(3, 2, 3), images()),
    "batch norm": lambda: (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), rows(4)),
    "batch norm, eval": lambda: (nn.BatchNorm2d(3).eval(), images()),
    "batch norm, no history": lambda: (nn.BatchNorm2d(3, track_running_stats=False), images()),
    "batch norm, plain average": lambda: (nn.BatchNorm2d(3, momentum=None), images()),
    "sync batch norm": lambda: (nn.SyncBatchNorm(3), images()),
    "instance norm": lambda: (
        nn.InstanceNorm2d(3, affine=True, track_running_stats=True),
        images(),
    ),
    "group norm": lambda: (nn.GroupNorm(1, 3), images()),
    "layer norm": lambda: (nn.Sequential(nn.LayerNorm(3), nn.RMSNorm(3)), rows()),
    "hand-written norms": lambda: (nn.Sequential(InPlaceRenorm(), InPlaceRenorm()), images()),
    "norm of centred data": lambda: (
        nn.Sequential(InPlaceRenorm(), InPlaceRenorm(), InPlaceRenorm()),
        rows(6, 3, 2, 2),
    ),
    "dropout": lambda: (nn.Sequential(nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout()), images()),
    "rrelu": lambda: (nn.Sequential(nn.Linear(3, 3), nn.RReLU()), rows()),
    "fractional pooling": lambda: (nn.FractionalMaxPool2d(2, output_size=2), images()),
    "embedding": lambda: (nn.Embedding(9, 4, padding_idx=0), tokens()),
    "sparse embedding": lambda: (nn.Embedding(9, 4, sparse=True), tokens()),
    "embedding bag": lambda: (nn.EmbeddingBag(9, 4), tokens()),
    "lstm": lambda: (first_output(nn.LSTM(3, 4, 2, batch_first=True, dropout=0.5)), rows(4, 2, 3)),
    "lstm cell": lambda: (nn.LSTMCell(3, 4), rows(), (rows(8, 4), rows(8, 4))),
    "attention": lambda: (nn.MultiheadAttention(4, 2, 0.1, batch_first=True), *[rows(4, 3, 4)] * 3),
    "transformer": transformer,
    "encoder for inference": encoder_for_inference,
    "resnet": lambda: (resnet(width=4, depth=1, classes=5), rows(8, 3, 32, 32)),
    "loss for each sample": lambda: (
        nn.CrossEntropyLoss(reduction="none"),
        rows(),
        tokens()[:, 0] % 3,
    ),
    "tied weights": tied,
    "parameter list": lambda: with_parameters(nn.ParameterList([rows(1)]), lambda held: held[0]),
    "parameter dict": lambda: with_parameters(nn.ParameterDict({"a": rows(1)}), lambda d: d["a"]),
    "weight norm": lambda: (parametrizations.weight_norm(nn.Linear(3, 2)), rows()),
    "weight norm by hook": lambda: (nn.utils.weight_norm(nn.Linear(3, 2)), rows()),
    "spectral norm": lambda: (parametrizations.spectral_norm(nn.Linear(3, 4)), rows()),
    "spectral norm by hook": lambda: (nn.utils.spectral_norm(nn.Linear(3, 4)), rows()),
    "pruned": lambda: (prune.l1_unstructured(nn.Linear(3, 4), "weight", 0.5), rows()),
    "frozen": lambda: (nn.Linear(3, 2).requires_grad_(False), rows()),
    "float64": lambda: (nn.Linear(3, 2).double(), rows().double()),
    "bfloat16": lambda: (nn.Linear(3, 2).bfloat16(), rows().bfloat16()),
    "rounding": cancelling,
    "bare .cuda()": lambda: (Net(lambda self, x: self.fc(x) + torch.ones(3).cuda()), rows()),
    "stray moved in forward": lambda: (Net(lambda s, x: s.fc(x) + s.t.to(x), t=rows(1)), rows()),
    "0-dim stray": lambda: (Net(lambda s, x: s.fc(x) * s.t, t=torch.tensor(2.0)), rows()),
    "cpu index": lambda: (Net(lambda s, x: s.fc(x)[:, s.t], t=torch.tensor([2, 0])), rows()),
    "argument passed whole": lambda: (
        Net(lambda self, x, w: self.fc(x) @ w.tensor.to(x.device)),
        rows(),
        Whole(rows(3).requires_grad_()),
    ),
    "nested arguments": lambda: (
        Net(lambda self, x, n: {"y": [self.fc(x["a"]) * x["b"][0] * n], "z": None}),
        {"a": rows(), "b": [rows()], "mode": "fast"},
        8,
    ),
    "rows filtered": lambda: (Net(lambda self, x: self.fc(x)[x[:, 0] > 0]), rows()),
    "rows flattened": lambda: (Net(lambda self, x: self.fc(x).flatten(0, 1)), rows(4, 2, 3)),
    "argmax": lambda: (Net(lambda self, x: (self.fc(x), x.argmax(1))), rows()),
    "sum and count": lambda: (
        Net(lambda s, x: (s.fc(x).sum()[None], x.new_tensor([len(x)]))),
        rows(),
    ),
    "noise": lambda: (Net(lambda self, x: self.fc(x) + torch.randn_like(x)), rows()),
    "gumbel": lambda: (Net(lambda self, x: F.gumbel_softmax(self.fc(x), hard=True)), rows()),
    "sampling": lambda: (
        Net(lambda s, x: torch.distributions.Beta(s.fc(x).exp(), 1).rsample()),
        rows(),
    ),
    "python noise": lambda: (Net(lambda self, x: self.fc(x) * random.random()), rows()),
    "numpy noise": lambda: (
        Net(lambda s, x: s.fc(x) + x.new_tensor(np.random.rand(len(x), 3))),
        rows(),
    ),
    "numpy noise for each row": lambda: (
        Net(lambda s, x: s.fc(x) + torch.from_numpy(np.random.rand(len(x), 3)).to(x)),
        rows(),
    ),
    "a random flip of each row": lambda: (
        Net(lambda s, x: s.fc(torch.stack([r.flip(0) if random.random() < 0.5 else r for r in x]))),
        rows(),
    ),
    "unseeded noise": lambda: (
        Net(lambda s, x: s.fc(x) * np.random.default_rng().random()),
        rows(),
    ),
    "rejection sampling": lambda: (Net(redraws), rows()),
    "cache for each device": lambda: (Net(per_device_cache, cache={}), rows()),
    "features kept for each device": lambda: (Net(kept_by_device, seen=defaultdict(list)), rows()),
    "scratch attributes": lambda: (Net(remembers_shape), rows()),
    "moving average": lambda: (Net(moving_average, {"average": torch.zeros(3)}), rows()),
    "step counter": lambda: (Net(counts_steps, {"steps": torch.tensor(0)}), rows()),
    "lock": lambda: (Net(locked, lock=threading.Lock()), rows()),
    "functional call": lambda: (Net(functional), rows()),
    "checkpoint": lambda: checkpointed(False),
    "reentrant checkpoint": lambda: checkpointed(True),
    "no arguments": lambda: (Constant(),),
    "fx graph": lambda: (torch.fx.symbolic_trace(nn.Sequential(nn.Linear(3, 2))), rows()),
}
if hasattr(torch.jit, "script"):  # gone in torch 2.16
    SOUND |= {
        "scripted batch norm": lambda: (torch.jit.script(nn.Sequential(nn.BatchNorm1d(3))), rows()),
        "scripted": lambda: (torch.jit.script(nn.Sequential(nn.Linear(3, 2), nn.ReLU())), rows()),
    }
