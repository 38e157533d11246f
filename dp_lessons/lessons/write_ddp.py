"""Lesson 11: the three things that DistributedDataParallel does, written by hand."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dp_lessons.exercises import Lesson, Mistake
from dp_lessons.exercises.ranks import (
    collectives_made,
    gradients_of,
    mine,
    on_ranks,
    rank_exercise,
    require_on_all,
)
from dp_lessons.exercises.trial import Trial
from dp_lessons.gpus.collectives.calls import BY_DDP
from dp_lessons.lessons._jobs import Batch, batches_by_rank, concatenated, mse, on_gpu, small_net

_SUMS = Mistake("sums", "`all_reduce` adds. Divide by the number of ranks.")
_LOCAL = Mistake("not averaged", "Each rank still has the gradient of its own batch.")


def pass_on(outgoing: Tensor, incoming: Tensor) -> None:
    """Send to the next rank and, at the same time, fill `incoming` from the one before."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    send = dist.P2POp(dist.isend, outgoing, (rank + 1) % ranks)
    receive = dist.P2POp(dist.irecv, incoming, (rank - 1) % ranks)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()


def _run_ring(ring: Callable[..., Any], inputs: list[list[Tensor]]) -> list[Any]:
    results = []
    for by_rank in inputs:
        with collectives_made() as made:
            ring(tensor := mine(by_rank).cuda())
        sends = [call for call in made if call.kind == "send"]
        results.append((tensor, {call.kind for call in made}, sum(c.numbers for c in sends)))
    return results


def _test_ring(ring: Any, t: Trial) -> None:
    lengths = [12 * t.rows, 12 * t.rows + 1, 2]
    inputs = [[torch.randn(length) for _ in range(t.gpus)] for length in lengths]
    t.now(lengths=lengths)
    for by_rank, results in zip(
        inputs, zip(*on_ranks(t, _run_ring, ring, inputs), strict=True), strict=True
    ):
        t.now(tensor=by_rank[0])
        budget = 2 * (t.gpus - 1) * math.ceil(len(by_rank[0]) / t.gpus)
        for rank, (tensor, kinds, sent) in enumerate(results):
            advice = "The point is to build the collective: use only sends and receives."
            t.require(
                kinds <= {"send", "recv"},
                "a collective was called",
                Mistake("calls a collective", advice),
            )
            known = {
                Mistake("not in place", "The result has to end up in `tensor` itself."): by_rank[
                    rank
                ]
            }
            t.close(f"rank {rank}'s tensor", tensor, torch.stack(by_rank).sum(0), known)
            if sent > budget:
                advice = "Send one chunk in each step, and never the whole tensor."
                t.over(
                    f"the count of numbers that rank {rank} sent",
                    sent,
                    budget,
                    Mistake("over budget", advice),
                )


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))


def _run_broadcast(copy_from_rank_0: Callable[..., Any], models: list[nn.Module]) -> Any:
    model = mine(models).cuda()
    weights = list(model.parameters())
    copy_from_rank_0(model)
    return _tensors(model), all(a is b for a, b in zip(weights, model.parameters(), strict=True))


def _test_broadcast(copy_from_rank_0: Any, t: Trial) -> None:
    models = [
        nn.Sequential(nn.Linear(t.width, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        for _ in range(t.gpus)
    ]
    for rank, model in enumerate(models):
        model[2].requires_grad_(False)
        model.register_buffer("scale", torch.rand(2), persistent=False)
        for _ in range(rank + 1):
            model(t.batch())
    states, kept = zip(*on_ranks(t, _run_broadcast, copy_from_rank_0, models), strict=True)
    advice = "An optimizer may hold the old ones. Change their values in place."
    t.require(all(kept), "the parameters were replaced", Mistake("new parameters", advice))
    missed = Mistake("misses some", "Frozen parameters count, and buffers, persistent or not.")
    require_on_all(t, list(states), _tensors(models[0]), apart=missed)


def _run_hooks(install: Callable[..., Any], model: nn.Module, batches: list[list[Batch]]) -> Any:
    found = []
    with collectives_made() as made:
        install(model.cuda())
        for number, batch in enumerate(on_gpu(mine(batches))):
            if number == 1:
                model.zero_grad()
            mse(model, batch).backward()
            found.append(copy.deepcopy(gradients_of(model)))
    return found, any(call.origin in BY_DDP for call in made)


def _test_hooks(install: Any, t: Trial) -> None:
    model, batches = small_net(t.width), batches_by_rank(t, 3)
    model[0].bias.requires_grad_(False)
    found, used_ddp = zip(*on_ranks(t, _run_hooks, install, model, batches), strict=True)
    t.require(
        not any(used_ddp), "DDP did the work", Mistake("uses DDP", "Write the hooks yourself.")
    )
    for number, step in enumerate(zip(*batches, strict=True)):
        remark = " (with no zero_grad before it)" if number == 2 else ""
        t.now(f"after backward {number + 1}{remark}")
        if number == 1:
            model.zero_grad()
        mse(model, concatenated(step)).backward()
        expected = gradients_of(model)
        sums = {name: value * t.gpus for name, value in expected.items()}
        require_on_all(t, [rank[number] for rank in found], expected, {_SUMS: sums}, _LOCAL)


def _run_buckets(average: Callable[..., Any], tensors: list[list[Tensor]], limit: int) -> Any:
    own = [tensor.cuda() for tensor in mine(tensors)]
    with collectives_made() as made:
        average(own, limit)
    return {f"gradient {at}": tensor for at, tensor in enumerate(own)}, [
        call.numbers for call in made
    ]


def _test_buckets(average: Any, t: Trial) -> None:
    unit = t.width
    shapes = [(2, unit), (unit,), (unit,), (3, unit), (9, unit), (unit,), (), (2, unit)]
    limit, calls = 4 * unit, 4  # the first three; the next; the large one; the last three
    tensors = [[torch.randn(shape) for shape in shapes] for _ in range(t.gpus)]
    t.now(limit=limit, sizes=list(map(math.prod, shapes)))
    results = on_ranks(t, _run_buckets, average, tensors, limit)
    sums = {f"gradient {at}": sum(each) for at, each in enumerate(zip(*tensors, strict=True))}
    stale = Mistake("not copied back", "`torch.cat` makes a copy. Copy the result back into each.")
    means = {name: value / t.gpus for name, value in sums.items()}
    require_on_all(t, [found for found, _ in results], means, {_SUMS: sums}, stale)
    sizes = results[0][1]
    if len(sizes) > calls:
        advice = "Fill a bucket for as long as the next gradient still fits."
        t.over("the number of calls", len(sizes), calls, Mistake("too many calls", advice))
    advice = (
        "Only a gradient that is larger than `limit` by itself may exceed it, and it goes alone."
    )
    fits = all(size <= limit or size == 9 * unit for size in sizes)
    t.require(fits, "a call carried too many numbers", Mistake("bucket too large", advice))


LESSON = Lesson(
    "11_write_ddp",
    "Write DDP yourself",
    "The same code on every rank, and different weights",
    (
        rank_exercise(
            "write-ddp/broadcast",
            "Start alike",
            answer="copy_from_rank_0",
            points=2,
            minutes=5,
            test=_test_broadcast,
            hints=(
                "`dist.broadcast(tensor, src=0)` overwrites `tensor` in place.",
                "Go through `parameters()` and `buffers()`. A `.detach()` shares their memory.",
            ),
        ),
        rank_exercise(
            "write-ddp/hooks",
            "Average during backward",
            answer="average_gradients",
            points=3,
            minutes=8,
            test=_test_hooks,
            hints=(
                "The hook is given the parameter. Work on its `.grad`, in place.",
                "A frozen parameter cannot have a hook. And `all_reduce` adds, where you want "
                "the mean.",
            ),
        ),
        rank_exercise(
            "write-ddp/buckets",
            "Fewer, larger calls",
            answer="average_in_buckets",
            points=3,
            minutes=10,
            test=_test_buckets,
            hints=(
                "Put the gradients into lists, in order. Start a new list when the next would not "
                "fit.",
                "For each list: flatten, `torch.cat`, all-reduce, divide, `split`, and `copy_` "
                "back.",
            ),
        ),
        rank_exercise(
            "write-ddp/ring",
            "The ring",
            answer="ring_all_reduce",
            points=4,
            minutes=15,
            test=_test_ring,
            hints=(
                "`tensor.tensor_split(n)` gives exactly `n` views, even if some are empty.",
                "In step `s` of the first half, send chunk `(rank - s) % n`, and add what "
                "arrives to "
                "chunk `(rank - s - 1) % n`.",
                "The second half goes on counting `s` with the same two formulas. It copies what "
                "arrives, in place of adding it.",
            ),
        ),
    ),
)
