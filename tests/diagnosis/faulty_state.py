"""Modules with faults in what they hold or write. Each function gives a call and its faults."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.diagnosis.building import Net, rows

FEATURES = []
OFFSET = torch.ones(3)


def strays_in_containers():
    def run(self, x):
        return x * self.scales[1] + self.table["shift"] + self.config.bias + self.pair[0] + OFFSET

    net = Net(
        run,
        scales=[torch.ones(3), torch.ones(3)],
        table={"shift": torch.ones(3)},
        config=SimpleNamespace(bias=torch.ones(3)),
        pair=(torch.ones(3), 1),
    )
    paths = ["scales[1]", "table['shift']", "config.bias", "pair[0]", "OFFSET"]
    return net, (rows(),), {("unmoved-attribute", path) for path in paths}


def stray_sliced_before_use():
    net = Net(lambda self, x: x + 2 * self.positions[: x.size(1)], positions=torch.randn(9, 3))
    return net, (rows(8, 5, 3),), {("unmoved-attribute", "positions")}


def stray_put_on_first_gpu():
    net = Net(lambda self, x: self.fc(x) * self.mask, mask=torch.ones(3).cuda())
    return net, (rows(),), {("unmoved-attribute", "mask")}


def cpu_tensor():
    net = Net(lambda self, x: self.fc(x) + torch.randn(x.shape) * 0.1)
    return net, (rows(),), {("cpu-tensor-in-forward", "")}


def cpu_tensor_from_numpy():
    net = Net(lambda self, x: self.fc(x) + torch.from_numpy(np.ones(3, "float32")))
    return net, (rows(),), {("cpu-tensor-in-forward", "")}


def cpu_initial_state():
    def run(self, x):
        return self.gru(x, torch.zeros(1, len(x), 4))[0]

    net = Net(run, gru=nn.GRU(3, 4, batch_first=True))
    net.fc.requires_grad_(False)
    return net, (rows(4, 2, 3),), {("cpu-tensor-in-forward", "")}


def remembered_device():
    net = Net(lambda self, x: self.fc(x) + torch.ones(3, device=self.where), where="cuda:0")
    return net, (rows(),), {("fixed-device", "where")}


def input_sent_to_first_gpu():
    return Net(lambda self, x: self.fc(x.to("cuda:0"))), (rows(),), {("fixed-device", "")}


def counter():
    def run(self, x):
        self.steps += 1
        return self.fc(x) * min(self.steps / 10, 1)

    return Net(run, steps=0), (rows(),), {("lost-write", "steps")}


def initialised_from_data():
    def run(self, x):
        if not self.ready:
            self.fc.bias.data.copy_(-x.mean(0))
            self.ready = True
        return x + 0 * self.fc(x)

    return Net(run, ready=False), (rows(),), {("first-batch-initialisation", "fc.bias")}


def weight_data_replaced():
    def run(self, x):
        self.fc.weight.data = self.fc.weight.data.sign()
        return self.fc(x)

    return Net(run), (rows(),), {("lost-write", "fc.weight")}


def side_loss():
    def run(self, x):
        y = self.fc(x)
        self.penalty = y.square().mean().item()
        return y

    return Net(run), (rows(),), {("lost-write", "penalty")}


def layer_made_in_forward():
    def run(self, x):
        if self.head is None:
            self.head = nn.Linear(3, 2).to(x.device)
        return self.head(self.fc(x))

    return Net(run, head=None), (rows(),), {("created-in-forward", "head")}


def lazy_layer():
    return nn.Sequential(nn.LazyLinear(2)), (rows(),), {("created-in-forward", "0")}


def row_counter():
    def run(self, x):
        self.seen += len(x)
        return self.fc(x)

    return Net(run, {"seen": torch.tensor(0)}), (rows(),), {("partial-update", "seen")}


def queue():
    def run(self, x):
        keys = self.fc(x)
        self.queue[: len(x)] = keys.detach()
        return keys

    return Net(run, {"queue": torch.randn(32, 3)}), (rows(),), {("partial-update", "queue")}


def hidden_buffer():
    class HidesBuffers(Net):
        def buffers(self, recurse=True):
            return iter(())

    net = HidesBuffers(lambda self, x: self.fc(x) + self.shift, {"shift": torch.ones(3)})
    return net, (rows(),), {("overridden-parameters", "shift")}


def filtered_named_parameters():
    class Filters(Net):
        def named_parameters(self, *args, **kwargs):
            pairs = super().named_parameters(*args, **kwargs)
            return ((name, weight) for name, weight in pairs if weight.requires_grad)

    net = Filters(lambda self, x: self.fc(x))
    net.fc.bias.requires_grad_(False)
    return net, (rows(),), {("overridden-parameters", "fc.bias")}


def silent_fallback_to_slow_weights():
    net = Net(lambda self, x: x * getattr(self.fc.bias, "gain", 1.0) + self.fc(x))
    net.fc.bias.gain = 3.0
    return net, (rows(),), {("parameter-attribute", "fc.bias.gain")}


def penalty_over_no_parameters():
    net = Net(lambda self, x: self.fc(x) + sum(w.square().sum() for w in self.fc.parameters()))
    return net, (rows(),), {("empty-parameters", "fc.parameters()")}


def closure():
    net = Net(lambda self, x: self.step(x))
    net.step = lambda x: net.fc(x).relu()
    return net, (rows(),), {("bound-to-original", "step")}


def partial_of_weight():
    net = Net(lambda self, x: self.project(x))
    net.project = partial(F.linear, weight=net.fc.weight, bias=net.fc.bias)
    return net, (rows(),), {("bound-to-original", "project")}


def patched_forward():
    net = nn.Sequential(nn.Linear(3, 3))
    unpatched = net[0].forward
    net[0].forward = lambda x: unpatched(x) * 2
    return net, (rows(),), {("bound-to-original", "0.forward")}


def list_of_registered_layers():
    net = Net(lambda self, x: self.order[0](x))
    net.order = [net.fc]
    return net, (rows(),), {("bound-to-original", "order")}


def list_of_unregistered_layers():
    def run(self, x):
        return self.blocks[1](self.blocks[0](self.fc(x)))

    net = Net(run, blocks=[nn.Linear(3, 3), nn.Linear(3, 3)])
    return net, (rows(),), {("unregistered-layer", f"blocks[{n}]") for n in (0, 1)}


def history():
    def run(self, x):
        self.history.append(x.abs().mean().item())
        return self.fc(x)

    return Net(run, history=[]), (rows(),), {("shared-write", "history")}


def samples_collected_in_any_order():
    def run(self, x):
        self.seen.extend(x[:, 0].tolist())
        return self.fc(x)

    return Net(run, seen=[]), (rows(),), {("shared-write", "seen")}


def count_in_helper_object():
    def run(self, x):
        self.stats.calls += 1
        return self.fc(x)

    return Net(run, stats=SimpleNamespace(calls=0)), (rows(),), {("shared-write", "stats.calls")}


def hook_into_global():
    net = nn.Sequential(nn.Linear(3, 3))
    net[0].register_forward_hook(lambda layer, args, output: FEATURES.append(output))
    return net, (rows(),), {("shared-write", "FEATURES")}


def shared_scratch():
    def run(self, x):
        self.skips.append(x)
        return self.fc(x).relu() + self.skips.pop()

    return Net(run, skips=[]), (rows(),), {("shared-write", "skips")}


def cache_in_shared_dict():
    def run(self, x):
        if "ramp" not in self.cache:
            self.cache["ramp"] = torch.arange(3.0, device=x.device)
        return self.fc(x) + self.cache["ramp"]

    return Net(run, cache={}), (rows(),), {("shared-write", "cache")}


def spare_head():
    net = Net(lambda self, x: self.fc(x), spare=nn.Linear(3, 1, bias=False))
    return net, (rows(),), {("unused-parameter", "spare.weight")}


def embedding_with_max_norm():
    return nn.Embedding(9, 4, max_norm=0.1), (torch.arange(8),), {("changed-in-place", "weight")}


def list_passed_in_to_be_filled():
    def run(self, x, collected):
        collected.append(self.fc(x))
        return x + collected[-1]

    return Net(run), (rows(), []), {("shared-write", "more[0]")}


def hook_that_writes_to_the_original():
    class Grabs(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.grabbed = nn.Linear(3, 3), None
            self.fc.register_forward_hook(self.grab)

        def grab(self, layer, args, output):
            self.grabbed = output

        def forward(self, x):
            return self.fc(x) + self.grabbed

    return Grabs(), (rows(),), {("bound-to-original", "fc.<forward hook>")}


def teacher_updated_through_no_parameters():
    def run(self, x):
        for slow, fast in zip(self.teacher.parameters(), self.fc.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)
        return self.fc(x)

    net = Net(run, teacher=nn.Linear(3, 3).requires_grad_(False))
    return net, (rows(),), {("empty-parameters", "teacher.parameters()")}


def weights_read_from_state_dict():
    net = Net(lambda self, x: self.fc(x) + self.state_dict()["fc.bias"])
    return net, (rows(),), {("empty-parameters", "state_dict()")}


def initialised_from_the_first_batch():
    def run(self, x):
        if not self.ready:
            self.fc.bias.data = -x.detach().mean(0)
            self.ready.fill_(True)
        return self.fc(x)

    net = Net(run, {"ready": torch.tensor(False)})
    return net, (rows(),), {("first-batch-initialisation", "fc.bias")}


def a_random_value_cached_on_first_use():
    def run(self, x):
        if self.noise is None:
            self.noise = torch.randn(3, device=x.device)
        return self.fc(x) + self.noise

    return Net(run, noise=None), (rows(),), {("lost-write", "noise")}
