"""What a DataParallel training step on two simulated GPUs costs, against the plain CPU step."""

import gc
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import psutil
import torch
from torch import nn

from dp_lessons.gpus import simulated_gpus

Step = Callable[[], None]


def mlp() -> tuple[nn.Module, torch.Tensor]:
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)), torch.randn(64, 32)


def conv_net(*channels: int) -> tuple[nn.Module, torch.Tensor]:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise((3, *channels)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    side = 32 // 2 ** len(channels)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels[-1] * side * side, 10))
    return model, torch.randn(64, 3, 32, 32)


def training_step(build: Callable[[], tuple[nn.Module, torch.Tensor]], device: str) -> Step:
    torch.manual_seed(0)
    model, x = build()
    model, x, labels = model.to(device), x.to(device), torch.randint(10, (len(x),), device=device)
    if device == "cuda":
        model = nn.DataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def seconds(step: Step, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def slowdown(
    build: Callable[[], tuple[nn.Module, torch.Tensor]], repeats: int, memory: str | None = None
) -> float:
    """The two take turns, so that a change in the machine's load falls on both."""
    plain = training_step(build, "cpu")
    with simulated_gpus(2):
        parallel = training_step(build, "cuda")
    ratios = []
    for _ in range(15):
        baseline = seconds(plain, repeats)
        with simulated_gpus(2, memory):  # a limit switches counting on
            ratios.append(seconds(parallel, repeats) / baseline)
    return statistics.median(ratios)


def growth() -> tuple[float, float]:
    """Resident memory and live Python objects after 2,000 steps, relative to before them."""
    readings = []
    with simulated_gpus(2):
        step = training_step(mlp, "cuda")
        for repeats in (500, 2000):
            seconds(step, repeats)
            gc.collect()
            readings.append((psutil.Process().memory_info().rss, len(gc.get_objects())))
    (memory, objects), (later_memory, later_objects) = readings
    return later_memory / memory, later_objects / objects


def main() -> int:
    memory, objects = growth()
    rows = [
        ("step time, 32-64-10 MLP at batch 64", slowdown(mlp, 60), 10.0),
        (
            "step time, 32-64-128 conv net at batch 64",
            slowdown(partial(conv_net, 32, 64, 128), 5),
            1.3,
        ),
        (
            "the same, counting memory",
            slowdown(partial(conv_net, 32, 64, 128), 5, "16GiB"),
            2.0,
        ),
        ("resident memory over 2,000 steps", memory, 1.02),
        ("Python objects over 2,000 steps", objects, 1.001),
    ]
    print(f"Simulator, torch {torch.__version__}, {torch.get_num_threads()} threads")
    for name, ratio, target in rows:
        verdict = "ok" if ratio <= target else "MISSED"
        print(f"  {name:<44}{ratio:7.3f}x  (at most {target:g}x)  {verdict}")
    # Between the two: DataParallel's fixed cost, a few milliseconds, still shows.
    tiny = slowdown(partial(conv_net, 16, 32), 7)
    print(f"  {'step time, 16-32 conv net at batch 64':<44}{tiny:7.3f}x  (for comparison)")
    return int(any(ratio > target for _, ratio, target in rows))


if __name__ == "__main__":
    sys.exit(main())
