"""Lesson 13: ranks whose weights part, with no error."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dp_lessons.exercises import Lesson, Mistake
from dp_lessons.exercises.ranks import (
    RANK_ERRORS,
    gradients_of,
    mine,
    on_ranks,
    rank_exercise,
    require_on_all,
    sgd_step,
)
from dp_lessons.exercises.trial import Trial
from dp_lessons.lessons._jobs import Batch, batches_by_rank, concatenated, mse, on_gpu, small_net
from dp_lessons.lessons.keyerror_on_replicate import TwoPart


class TwoHeads(nn.Module):
    """One trunk, and a head for each of two tasks. A batch belongs to one task."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.trunk = nn.Linear(width, 8)
        self.heads = nn.ModuleList([nn.Linear(8, 1), nn.Linear(8, 1)])

    def forward(self, x: Tensor, task: int) -> Tensor:
        return self.heads[task](self.trunk(x).tanh())


def _nudge(weight: Tensor) -> None:
    weight.view(-1)[-1] = weight.view(-1)[-1].nextafter(weight.new_tensor(9.0))


# What is done to the last rank's copy, and whether its parameters then differ.
_CHANGES: dict[str, tuple[Callable[[Any], object], bool]] = {
    "nothing differs": (lambda model: None, False),
    "one weight is doubled": (lambda model: model[0].weight.mul_(2), True),
    "only a buffer differs": (lambda model: model[1].running_mean.add_(1), False),
    "one number differs in its last digit": (lambda model: _nudge(model[2].weight), True),
    "two rows are swapped": (lambda model: model[0].weight.copy_(model[0].weight.flip(0)), True),
    "a frozen parameter differs": (lambda model: model[0].bias.add_(1), True),
}


def _run_assertion(assert_in_sync: Callable[..., Any], model: Any) -> list[tuple[bool, bool]]:
    results = []
    for change, _ in _CHANGES.values():
        own, raised = copy.deepcopy(model).cuda(), False
        if dist.get_rank() == dist.get_world_size() - 1:
            with torch.no_grad():
                change(own)
        before = copy.deepcopy(own.state_dict())
        try:
            assert_in_sync(own)
        except AssertionError:
            raised = True
        dist.barrier()
        results.append((raised, all(map(torch.equal, before.values(), own.state_dict().values()))))
    return results


def _test_in_sync(assert_in_sync: Any, t: Trial) -> None:
    model = nn.Sequential(nn.Linear(t.width, 2), nn.BatchNorm1d(2), nn.Linear(2, 3))
    model[0].bias.requires_grad_(False)
    results = zip(*on_ranks(t, _run_assertion, assert_in_sync, model), strict=True)
    for (what, (_, differs)), ranks in zip(_CHANGES.items(), results, strict=True):
        t.now(f"when {what}")
        raised, kept = zip(*ranks, strict=True)
        advice = "A check must not repair what it checks. Send a copy."
        t.require(all(kept), "the model was changed", Mistake("changes the model", advice))
        if not (differs and t.gpus > 1):
            advice = "Compare the parameters alone, and without arithmetic that rounds."
            t.require(not any(raised), "it raised", Mistake("false alarm", advice))
            continue
        advice = (
            "Compare each number of each parameter exactly: no sum, no tolerance, none left out."
        )
        t.require(any(raised), "nothing was raised", Mistake("misses a drift", advice))
        advice = "A rank that goes on alone will hang. Share the result before you raise."
        t.require(all(raised), "only some ranks raised", Mistake("not on every rank", advice))


def _run_thaw(
    fine_tune: Callable[..., Any], model: nn.Module, batches: list[list[Batch]], frozen: int
) -> Any:
    fine_tune(model.cuda(), on_gpu(mine(batches)), frozen)
    return model.state_dict()


def _test_thaw(fine_tune: Any, t: Trial) -> None:
    model, frozen = TwoPart(t.width), t.width - 1
    batches = batches_by_rank(t, frozen + 2)
    t.now(frozen_steps=frozen)
    states = on_ranks(t, _run_thaw, fine_tune, model, batches, frozen)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    for number, step in enumerate(zip(*batches, strict=True)):
        model.backbone.requires_grad_(number >= frozen)
        optimizer.zero_grad()
        mse(model, concatenated(step)).backward()
        optimizer.step()
    apart = Mistake(
        "thawed behind DDP's back", "The wrapper watches what was trainable when it was built."
    )
    advice = (
        "The ranks agree, but not with one device. Is the momentum kept, and the backbone still "
        "until the thaw?"
    )
    require_on_all(
        t, states, model.state_dict(), apart=apart, otherwise=Mistake("trains differently", advice)
    )


def _run_branches(train: Callable[..., Any], model: nn.Module, batches: list[list[Any]]) -> Any:
    train(model.cuda(), [(x.cuda(), y.cuda(), task) for x, y, task in mine(batches)])
    return model.state_dict()


def _test_branches(train: Any, t: Trial) -> None:
    model = TwoHeads(t.width)
    batches = [
        [(*batch, task) for batch, task in zip(own, (0, rank % 2, 1, 1 - rank % 2), strict=True)]
        for rank, own in enumerate(batches_by_rank(t, 4))
    ]
    t.now(**{"tasks by rank": [[task for *_, task in own] for own in batches]})
    states = on_ranks(t, _run_branches, train, model, batches)
    for step in zip(*batches, strict=True):
        sgd_step(model, torch.stack([F.mse_loss(model(x, task), y) for x, y, task in step]).mean())
    require_on_all(t, states, model.state_dict())


class _Listening(ReduceLROnPlateau):
    heard: tuple[float, ...] = ()

    def step(self, metrics: Any, epoch: Any = None) -> None:  # type: ignore[override]
        self.heard += (float(metrics),)


def _run_schedule(end_of_epoch: Callable[..., Any], losses: list[Tensor]) -> Any:
    scheduler = _Listening(torch.optim.SGD([nn.Parameter(torch.ones(1))]))
    end_of_epoch(scheduler, mine(losses).cuda())
    return torch.tensor(scheduler.heard)


def _test_schedule(end_of_epoch: Any, t: Trial) -> None:
    losses = [torch.rand(t.rows - 2 * rank) + rank for rank in range(t.gpus)]
    t.now(**{"len(losses) by rank": list(map(len, losses))})
    for rank, heard in enumerate(on_ranks(t, _run_schedule, end_of_epoch, losses)):
        advice = "Each rank has a scheduler of its own, and each must be stepped once."
        t.equal(
            f"the number of scheduler steps on rank {rank}",
            len(heard),
            1,
            Mistake("not on every rank", advice),
        )
        means = torch.stack([each.mean() for each in losses])
        known = {
            Mistake("local metric", "That is this rank's own mean."): means[rank],
            Mistake("mean of means", "The ranks have different numbers of losses."): means.mean(),
        }
        t.close(f"what rank {rank}'s scheduler got", heard[0], torch.cat(losses).mean(), known)


def _run_maml(meta_backward: Callable[..., Any], model: nn.Module, tasks: list[list[Batch]]) -> Any:
    meta_backward(model.cuda(), *on_gpu(mine(tasks)))
    return gradients_of(model)


def _meta_gradient(model: nn.Module, tasks: list[list[Batch]], exact: bool) -> dict[str, Any]:
    twin = copy.deepcopy(model)
    for support, (x, y) in tasks:
        slopes = torch.autograd.grad(
            mse(twin, support), list(twin.parameters()), create_graph=exact
        )
        fast = {n: w - 0.1 * g for (n, w), g in zip(twin.named_parameters(), slopes, strict=True)}
        (F.mse_loss(functional_call(twin, fast, (x,)), y) / len(tasks)).backward()
    return gradients_of(twin)


def _test_maml(meta_backward: Any, t: Trial) -> None:
    model, tasks = small_net(t.width), batches_by_rank(t, 2)
    found, exact = (
        on_ranks(t, _run_maml, meta_backward, model, tasks),
        _meta_gradient(model, tasks, True),
    )
    known = {
        Mistake("first order", "Keep `create_graph=True`."): _meta_gradient(model, tasks, False),
        Mistake("sums", "Divide by the number of ranks."): {
            n: g * t.gpus for n, g in exact.items()
        },
    }
    require_on_all(t, found, exact, known)


_UNUSED = Mistake(
    "unused head", "DDP is waiting for the gradient of the head that this batch did not use."
)

LESSON = Lesson(
    "13_silent_drift",
    "Silent drift",
    "The ranks' weights part, and nothing says so",
    (
        rank_exercise(
            "silent-drift/in-sync",
            "Detect a drift",
            answer="assert_in_sync",
            points=3,
            minutes=10,
            test=_test_in_sync,
            hints=(
                "Broadcast a copy of rank 0's parameter, and compare it with `torch.equal`.",
                "Rank 0 always equals itself. All-reduce the results, so that it hears of a "
                "difference.",
            ),
        ),
        rank_exercise(
            "silent-drift/thaw",
            "Thaw safely",
            answer="fine_tune",
            points=3,
            minutes=6,
            test=_test_thaw,
            hints=(
                "When does DDP look at `requires_grad`?",
                "Build a new wrapper after the thaw. The optimizer holds the same parameters, so "
                "it can stay.",
            ),
        ),
        rank_exercise(
            "silent-drift/branches",
            "An unused branch",
            answer="train_tasks",
            points=2,
            minutes=4,
            test=_test_branches,
            errors={"finished reduction|DDP's backward": _UNUSED, **RANK_ERRORS},
            hints=(
                "The error above names the remedy.",
                "It is one argument of DistributedDataParallel.",
            ),
        ),
        rank_exercise(
            "silent-drift/scheduler",
            "One metric for every scheduler",
            answer="end_of_epoch",
            points=2,
            minutes=5,
            test=_test_schedule,
            hints=(
                "This is lesson 09's accuracy again.",
                "All-reduce a sum and a count, and then divide.",
            ),
        ),
        rank_exercise(
            "silent-drift/maml",
            "MAML on many ranks",
            answer="meta_backward",
            points=3,
            minutes=8,
            test=_test_maml,
            hints=(
                "The wrapper is built, but is it ever called?",
                "You can do without it: after `backward`, average each `.grad` as in lesson 11.",
            ),
        ),
    ),
)
