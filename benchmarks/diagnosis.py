"""What `diagnose` costs on a ResNet-18, and on a model with ten times the weights and layers.

Each model is measured in a process of its own. Times are CPU seconds on one thread, so that other
work on the machine hardly changes the ratios.
"""

import multiprocessing
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import nn

import dp_lessons

BATCH = (16, 3, 64, 64)
MOST_STEPS = 15
MOST_GROWTH = 1.3  # of time and of memory, over the growth of the model itself


class Block(nn.Module):
    def __init__(self, narrow: int, wide: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_conv(narrow, wide, 3, stride), nn.ReLU(inplace=True), *_conv(wide, wide, 3, 1)
        )
        self.skip = nn.Sequential(*(_conv(narrow, wide, 1, stride) if stride > 1 else ()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.body(x) + self.skip(x))


def _conv(narrow: int, wide: int, size: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(narrow, wide, size, stride, size // 2, bias=False), nn.BatchNorm2d(wide)


def resnet(width: int = 64, depth: int = 2, classes: int = 1000) -> nn.Module:
    """ResNet-18 by default; `depth` is the number of blocks in each of its four stages."""
    layers = [*_conv(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    narrow = width
    for wide in (width, 2 * width, 4 * width, 8 * width):
        for _ in range(depth):
            layers.append(Block(narrow, wide, wide // narrow))
            narrow = wide
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(narrow, classes))


class Cost(NamedTuple):
    weights: int
    step: float
    diagnosis: float
    memory: int


def _seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def _peak_growth(work: Callable[[], object]) -> int:
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return max(sizes) - sizes[0]


def measure(depth: int) -> Cost:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, images = resnet(depth=depth), torch.randn(BATCH)
    labels = torch.arange(len(images))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    def diagnose() -> None:
        diagnosis = dp_lessons.diagnose(model, (images,))
        if not diagnosis.ok:
            raise SystemExit(f"false alarm:\n{diagnosis}")

    dp_lessons.diagnose(nn.Linear(1, 1), (torch.ones(2, 1),))  # imports are not the subject
    memory = _peak_growth(diagnose)
    weights = sum(weight.numel() for weight in model.parameters())
    plain = statistics.median(_seconds(step) for _ in range(5))
    return Cost(weights, plain, _seconds(diagnose), memory)


def main() -> int:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        small, large = pool.map(measure, (2, 19))
    for cost in (small, large):
        print(
            f"{cost.weights / 1e6:.1f} M weights: step {cost.step:.2f} s, "
            f"diagnosis {cost.diagnosis:.2f} s and {cost.memory / 2**20:.0f} MiB"
        )
    size = large.weights / small.weights
    ratios = [
        ("ResNet-18 diagnosis / training step", small.diagnosis / small.step, MOST_STEPS),
        ("growth in time / growth in size", large.diagnosis / small.diagnosis / size, MOST_GROWTH),
        ("growth in memory / growth in size", large.memory / small.memory / size, MOST_GROWTH),
    ]
    for name, ratio, target in ratios:
        print(f"{name}: {ratio:.2f} (at most {target}){'' if ratio <= target else '  MISSED'}")
    return int(any(ratio > target for _, ratio, target in ratios))


if __name__ == "__main__":
    sys.exit(main())
