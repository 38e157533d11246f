"""Lesson 12: ranks that wait for each other."""

import copy
import os
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dp_lessons.exercises import Case, Exercise, Lesson, Mistake
from dp_lessons.exercises.ranks import mine, on_ranks, rank_exercise, require_on_all, sgd_step
from dp_lessons.exercises.trial import Trial
from dp_lessons.gpus import launch
from dp_lessons.gpus.collectives.job import stop_checking
from dp_lessons.introspect.torch_internals import flight_record
from dp_lessons.lessons._jobs import Batch, batches_by_rank, concatenated, mse, on_gpu, small_net

Entry = dict[str, Any]
_FIELDS = ("collective_seq_id", "profiling_name", "input_sizes")


def flight_dumps(job: Callable[[], None], ranks: int) -> list[list[Entry]]:
    """Run `job` over gloo with torch's flight recorder on, and our own checker off.

    The job must not wait for a collective that cannot finish.
    """
    return launch(_record_flight, ranks, job)


def _record_flight(job: Callable[[], None]) -> list[Entry]:
    os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
    dist.init_process_group("gloo")
    stop_checking()
    job()
    return [{name: entry[name] for name in _FIELDS} for entry in flight_record()]


def _test_culprit(culprit: Any, t: Trial) -> None:
    for fault in ("other kind", "other size", "never came", "other kind"):
        ranks, at = t.width + 1, t.rows + random.randrange(10)
        odd = random.randrange(ranks)
        calls = [("gloo:all_reduce", [[random.randint(2, 99)]]) for _ in range(at + 2)]
        dumps = []
        for rank in range(ranks):
            own = list(calls[: at + rank % 2])  # some ranks have queued one call more
            if rank == odd:
                name, sizes = calls[at - 1]
                wrong = ("gloo:broadcast", sizes) if fault == "other kind" else (name, [[1]])
                own[at - 1 :] = [] if fault == "never came" else [wrong, *calls[at - 1 : at + 1]]
            entries = [dict(zip(_FIELDS, (n, *call), strict=True)) for n, call in enumerate(own, 1)]
            dumps.append(entries[-6:])
        t.now(
            f"for {ranks} dumps in which one rank has a call of an{fault}"
            if fault != "never came"
            else f"for {ranks} dumps in which one rank never makes a call"
        )
        found = culprit(copy.deepcopy(dumps))
        t.equal("the result", tuple(found) if isinstance(found, list) else found, (odd, at))


def _run_stop(
    fit: Callable[..., Any], model: nn.Module, batches: list[list[Batch]], last: int
) -> Any:
    asked = []

    def is_done(step: int) -> bool:
        asked.append(step)
        return step >= last

    fit(DistributedDataParallel(model.cuda()), on_gpu(mine(batches)), is_done)
    return model.state_dict(), asked


def _test_stop(fit: Any, t: Trial) -> None:
    model, batches, last = small_net(t.width), batches_by_rank(t, t.width + 3), t.width - 1
    t.now(f"when `is_done` says yes after step {last}")
    states, asked = zip(*on_ranks(t, _run_stop, fit, model, batches, last), strict=True)
    advice = "Only rank 0 has the validation data. Send its answer to the others."
    t.require(not any(asked[1:]), "another rank called `is_done`", Mistake("all ask", advice))
    for step in list(zip(*batches, strict=True))[: last + 1]:
        sgd_step(model, mse(model, concatenated(step)))
    late = Mistake("wrong number of steps", "Stop right after the step for which it says yes.")
    require_on_all(t, list(states), model.state_dict(), otherwise=late)


def _run_uneven(train: Callable[..., Any], model: nn.Module, batches: list[list[Batch]]) -> Any:
    train(DistributedDataParallel(model.cuda()), on_gpu(mine(batches)))
    return model.state_dict()


def _test_uneven(train: Any, t: Trial) -> None:
    counts = [(3, t.width + 2, 1, 2)[rank] for rank in range(t.gpus)]
    model, batches = small_net(t.width), batches_by_rank(t, counts)
    t.now(**{"batches by rank": counts})
    states, short = on_ranks(t, _run_uneven, train, model, batches), model.state_dict()
    for step in range(max(counts)):
        losses = [mse(model, own[step]) for own in batches if step < len(own)]
        sgd_step(model, torch.stack(losses).sum() / t.gpus)
        short = copy.deepcopy(model.state_dict()) if step < min(counts) else short
    dropped = Mistake("drops batches", "That ends the hang, but some batches are never used.")
    require_on_all(t, states, model.state_dict(), {dropped: short})


def _run_skip(step: Callable[..., Any], model: nn.Module, batches: list[list[Batch]]) -> Any:
    wrapped = DistributedDataParallel(model.cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    stepped = [bool(step(wrapped, optimizer, x, y)) for x, y in on_gpu(mine(batches))]
    return model.state_dict(), stepped


def _test_skip(step: Any, t: Trial) -> None:
    model, batches = small_net(t.width), batches_by_rank(t, 5)
    batches[-1][1][0][0, 0], batches[0][3][1][0, 0] = torch.nan, 1e20
    t.now(
        "with a NaN on the last rank in the second batch, and an infinite loss on rank 0 in the "
        "fourth,"
    )
    states, stepped = zip(*on_ranks(t, _run_skip, step, model, batches), strict=True)
    advice = "A loss that is NaN or infinite on any one rank must stop the step on all of them."
    for rank, found in enumerate(stepped):
        t.equal(
            f"what rank {rank} returned",
            found,
            [True, False] * 2 + [True],
            Mistake("misses a bad batch", advice),
        )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for sound in list(zip(*batches, strict=True))[::2]:
        optimizer.zero_grad()
        mse(model, concatenated(sound)).backward()
        optimizer.step()
    moved = Mistake(
        "steps anyway",
        "Is `zero_grad` still there? And with momentum, even zero gradients move the weights.",
    )
    require_on_all(t, list(states), model.state_dict(), otherwise=moved)


def _run_gather(gather: Callable[..., Any], inputs: list[list[Tensor]]) -> Any:
    results = [gather(own := mine(by_rank).cuda()) for by_rank in inputs]
    return [(each, getattr(each, "device", None) == own.device) for each in results]


def _test_gather(gather: Any, t: Trial) -> None:
    lengths = [0 if rank == 1 else t.rows - rank // 2 for rank in range(t.gpus)]
    inputs = [
        [torch.randn(2 + 3 * rank % 5, t.width).relu().mul(rank % 2) for rank in range(t.gpus)],
        [torch.randint(9, (length,)) for length in lengths],
    ]
    for rank, results in enumerate(on_ranks(t, _run_gather, gather, inputs)):
        for by_rank, (found, is_home) in zip(inputs, results, strict=True):
            t.now(**{"shapes by rank": [tuple(each.shape) for each in by_rank]})
            padded = Mistake(
                "wrong rows", "Cut each part to its true length. Real rows may be zero."
            )
            t.close(f"rank {rank}'s result", found, torch.cat(by_rank), wrong_shape=padded)
            t.equal("the result's dtype", found.dtype, by_rank[0].dtype)
            t.require(is_home, f"the result was not on rank {rank}'s GPU")


LESSON = Lesson(
    "12_the_hang",
    "The hang",
    "The job stops, with every GPU busy and no error",
    (
        Exercise(
            "the-hang/culprit",
            "Read the flight recorder",
            answer="culprit",
            points=3,
            minutes=10,
            test=_test_culprit,
            own_cases=(Case(0, 8, 2, 0), Case(0, 9, 3, 1), Case(0, 12, 7, 2)),
            hints=(
                "Make a dict for each rank, from `collective_seq_id` to the name and the sizes.",
                "Start at the largest of the ranks' first numbers: every dump still reaches back "
                "that far. Go up until the ranks differ. A missing call is `None`.",
                "The odd rank is the one whose entry occurs only once.",
            ),
        ),
        rank_exercise(
            "the-hang/stop",
            "Stop together",
            answer="fit",
            points=2,
            minutes=6,
            test=_test_stop,
            hints=(
                "Rank 0 decides, and every rank must hear the decision, after every step.",
                "Put it in a GPU tensor, and call `dist.broadcast` outside the `if`.",
            ),
        ),
        rank_exercise(
            "the-hang/uneven",
            "Uneven inputs",
            answer="train_all",
            points=2,
            minutes=4,
            test=_test_uneven,
            hints=(
                "The paragraph above names the tool.",
                "The whole loop goes inside the `with` block.",
            ),
        ),
        rank_exercise(
            "the-hang/skip",
            "Skip a bad batch together",
            answer="safe_step",
            points=3,
            minutes=6,
            test=_test_skip,
            hints=(
                "Each rank knows only whether its own loss is finite.",
                "All-reduce a flag, on every rank and for every batch, before anybody returns.",
            ),
        ),
        rank_exercise(
            "the-hang/ragged",
            "Gather ragged results",
            answer="gather_rows",
            points=3,
            minutes=8,
            test=_test_gather,
            hints=(
                "Two collectives: first the numbers of rows, then the rows.",
                "Pad to the largest number of rows, gather, and cut each part to its own number.",
            ),
        ),
    ),
)
