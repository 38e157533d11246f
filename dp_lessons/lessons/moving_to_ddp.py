"""Lesson 09: one process a GPU. These checks start real processes."""

import copy
import functools
import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dp_lessons.exercises import Exercise, Lesson, Mistake, Question, predictions, raises
from dp_lessons.exercises.ranks import (
    RANK_ERRORS,
    in_group,
    on_ranks,
    require_trained_alike,
    trained,
)
from dp_lessons.exercises.trial import Trial
from dp_lessons.gpus import launch
from dp_lessons.lessons.keyerror_on_replicate import ForumNet, TwoPart
from dp_lessons.lessons.lost_buffers import ForumRenorm
from dp_lessons.lessons.split_args import ForumModel
from dp_lessons.lessons.tensor_vs_parameter import ForumLinear
from dp_lessons.lessons.unmoved_attributes import ForumBlock


def _try_the_five() -> dict[str, bool]:
    """In one rank: whether each forum model still shows its symptom."""
    x = torch.randn(10, 3).cuda()

    def run(model: nn.Module, *args: Any) -> Tensor:
        gpu = torch.cuda.current_device()
        return DistributedDataParallel(model.cuda(), device_ids=[gpu])(x, *args)

    renorm = ForumRenorm(3)
    run(renorm)
    params = [torch.ones(4, 3).cuda(), torch.ones(4).cuda()]
    return {
        "unmoved attributes": raises(lambda: run(ForumBlock(3, 4)), RuntimeError),
        "lost buffers": not renorm.running_mean.any() or renorm.r_max == 1,
        "KeyError on replicate": raises(lambda: run(ForumNet(3)), KeyError),
        "split arguments": run(ForumModel(), params).shape != (10, 4),
        "Tensor or Parameter": raises(lambda: run(ForumLinear(3, 2)), AttributeError),
    }


@functools.cache
def _still_fails() -> dict[str, bool]:
    return dict(launch(in_group, 2, _try_the_five)[1])


def _test_port(train: Any, t: Trial) -> None:
    model = TwoPart(t.width)
    batches = [(t.batch(), t.batch(t.rows, 1)) for _ in range(3)]
    t.now("after 3 steps", x=batches[0][0])
    twin = copy.deepcopy(model)
    for x, y in batches:
        slopes = torch.autograd.grad((twin(x) - y).square().mean(), list(twin.parameters()))
        for weight, slope in zip(twin.parameters(), slopes, strict=True):
            weight.detach().sub_(0.1 * slope)
    require_trained_alike(t, t.launch(trained, train, model, batches), twin, t.rows)


def _test_sampler(epochs_of: Any, t: Trial) -> None:
    size, batch_size = 12 * t.gpus, t.width + 2
    t.now(**{"len(dataset)": size, "batch_size": batch_size})
    ranks = on_ranks(t, _as_lists, epochs_of, list(range(size)), batch_size)
    t.equal("the number of epochs", [len(rank) for rank in ranks], [3] * t.gpus)
    orders, shares = [], set()
    for epoch in zip(*ranks, strict=True):
        sizes = [len(part) for part in torch.arange(12).split(batch_size)]
        seen = [item for batches in epoch for batch in batches for item in batch]
        advice = "Every rank reads the whole dataset, so more GPUs only repeat the work."
        repeated = t.gpus > 1 and len(seen) == size * t.gpus
        t.require(not repeated, "each item was seen by every rank", Mistake("no sharding", advice))
        t.equal("the number of items in an epoch", len(seen), size)
        advice = "The ranks have to agree on one shuffle before each takes its part."
        mistake = Mistake("ranks shuffle differently", advice)
        t.equal("the sorted items of an epoch", sorted(seen), list(range(size)), mistake)
        for batches in epoch:
            t.equal("a rank's batch sizes", [len(batch) for batch in batches], sizes)
        orders.append(seen)
        shares.add(frozenset(item for batch in epoch[0] for item in batch))
    advice = "The sampler's shuffle is seeded with the epoch, and nobody has told it the epoch."
    fresh = all(a != b for a, b in itertools.combinations(orders, 2))
    t.require(fresh, "two epochs had the same order", Mistake("no set_epoch", advice))
    advice = "Shuffle the whole dataset for each epoch, and share it out afterwards."
    same = "rank 0 had the same items in every epoch"
    t.require(t.gpus == 1 or len(shares) > 1, same, Mistake("a fixed subset", advice))


def _as_lists(epochs_of: Callable[..., Any], dataset: list[int], batch_size: int) -> list[Any]:
    torch.manual_seed(dist.get_rank())  # as in real jobs, the ranks' generators differ
    epochs = epochs_of(dataset, batch_size, 3)
    return [[[int(item) for item in batch] for batch in epoch] for epoch in epochs]


def _test_metrics(accuracy: Any, t: Trial) -> None:
    # Rank 0 has many rows and gets most right; the others have few and get one.
    counts = [(t.rows, t.rows - 1)] + [(2 + rank, 1) for rank in range(1, t.gpus)]
    settings = [counts, [*counts[:-1], (0, 0)]][: t.gpus]
    results = on_ranks(t, _accuracies, accuracy, settings)
    for number, setting in enumerate(settings):
        t.now(**{"(rows, correct) by rank": setting})
        rows, correct = torch.tensor(setting, dtype=torch.float32).T
        for rank, values in enumerate(results):
            advice = "The ranks have different numbers of rows. Add up counts, and divide once."
            known = {
                Mistake("local only", "That is this rank's own figure."): (correct / rows)[rank],
                Mistake("mean of accuracies", advice): (correct / rows).mean(),
            }
            actual = torch.tensor(values[number])
            t.close(f"rank {rank}'s result", actual, correct.sum() / rows.sum(), known)


def _accuracies(accuracy: Callable[..., Any], settings: list[Any]) -> list[float]:
    results = []
    for setting in settings:
        rows, correct = setting[int(os.environ["RANK"])]
        labels = torch.arange(rows) % 3
        guesses = torch.where(torch.arange(rows) < correct, labels, (labels + 1) % 3)
        results.append(float(accuracy(torch.eye(3)[guesses].cuda(), labels.cuda())))
    return results


def _on_cluster(name: str) -> int:
    """torchrun numbers the processes node by node."""
    processes = list(itertools.product(range(3), range(4)))
    _, local_rank = me = (1, 2)
    values = {"RANK": processes.index(me), "LOCAL_RANK": local_rank, "WORLD_SIZE": len(processes)}
    return {**values, "GPU": local_rank, "rows": 32 * len(processes)}[name]


def _as_text(number: int) -> list[str]:
    return [str(number)]  # as the environment has it


def _as_device(gpu: int) -> list[str]:
    return [str(gpu), f"cuda:{gpu}", f"gpu {gpu}"]


_NO_REPLICAS = "Does this bug need a replica, or scatter? DDP has neither."

LESSON = Lesson(
    "09_moving_to_ddp",
    "Moving to DDP",
    "Ranks drift apart, repeat each other's data or report different metrics",
    (
        Exercise(
            "moving-to-ddp/port",
            "Port a training loop",
            answer="train",
            kind="ddp",
            points=4,
            minutes=12,
            test=_test_port,
            errors=RANK_ERRORS,
            hints=(
                "The cell above shows the first and last lines: choose the GPU, join the group, "
                "and leave it at the end.",
                "DDP cuts nothing. `x.chunk(dist.get_world_size())[dist.get_rank()]` is your part.",
                "Gradients are averaged only if you call the DDP wrapper, not the model inside it.",
            ),
        ),
        Exercise(
            "moving-to-ddp/sampler",
            "Share out the data",
            answer="epochs_of",
            kind="ddp",
            points=2,
            minutes=6,
            test=_test_sampler,
            errors=RANK_ERRORS,
            hints=(
                "`DataLoader` takes `sampler=` in place of `shuffle=`.",
                "Read the warning in `help(DistributedSampler)`.",
            ),
        ),
        Exercise(
            "moving-to-ddp/metrics",
            "One number for all ranks",
            answer="accuracy",
            kind="ddp",
            points=3,
            minutes=6,
            test=_test_metrics,
            errors=RANK_ERRORS,
            hints=(
                "This is lesson 06's mean of means again. Which two numbers add up?",
                "`dist.all_reduce(t)` sums a GPU tensor over the ranks, in place. Every rank must "
                "call it, even one with no rows.",
            ),
        ),
        Exercise(
            "moving-to-ddp/survivors",
            "Which of the five survive?",
            answer="still_fails",
            kind="predict",
            points=1,
            minutes=4,
            test=predictions(
                {
                    name: Question(partial(lambda key: _still_fails()[key], name), _NO_REPLICAS)
                    for name in [
                        "unmoved attributes",
                        "lost buffers",
                        "KeyError on replicate",
                        "split arguments",
                        "Tensor or Parameter",
                    ]
                },
                choices=(True, False),
            ),
            hints=(_NO_REPLICAS, "Which of the five failed on a single GPU too?"),
        ),
        Exercise(
            "moving-to-ddp/torchrun",
            "Find yourself in a cluster",
            answer="cluster",
            kind="predict",
            points=1,
            minutes=3,
            test=predictions(
                {
                    key: Question(
                        partial(_on_cluster, name),
                        nudge,
                        also=_as_device if name == "GPU" else _as_text,
                    )
                    for key, name, nudge in [
                        ("WORLD_SIZE", "WORLD_SIZE", "Count the processes on all the nodes."),
                        ("RANK", "RANK", "Ranks start at 0 and run on from node to node."),
                        ("LOCAL_RANK", "LOCAL_RANK", "This starts from 0 again on each node."),
                        ("the GPU it should use", "GPU", "Each node numbers its own GPUs from 0."),
                        (
                            "rows behind each optimizer step",
                            "rows",
                            "Every rank has its own loader.",
                        ),
                    ]
                }
            ),
            hints=("Everything is counted from 0.", "Node 0 has ranks 0 to 3."),
        ),
    ),
)
