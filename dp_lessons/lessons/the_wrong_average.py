"""Lesson 14: every rank agrees, and the gradient is not the one that one GPU gives."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dp_lessons.exercises import Lesson, Mistake
from dp_lessons.exercises.ranks import (
    collectives_made,
    gradients_of,
    mine,
    my_rows,
    on_ranks,
    rank_exercise,
    require_on_all,
)
from dp_lessons.exercises.trial import Trial
from dp_lessons.lessons._jobs import Batch, batches_by_rank, concatenated, mse, on_gpu, small_net


def _run_backward(
    accumulate: Callable[..., Any], model: nn.Module, batches: list[list[Batch]]
) -> Any:
    wrapped = DistributedDataParallel(model.cuda())
    backward_passes: list[Tensor] = []
    next(model.parameters()).register_post_accumulate_grad_hook(backward_passes.append)
    with collectives_made() as made:
        accumulate(wrapped, on_gpu(mine(batches)))
    return (
        gradients_of(model),
        sum(call.kind == "all_reduce" for call in made),
        len(backward_passes),
    )


def _accumulated(t: Trial, answer: Any, model: nn.Module, batches: list[list[Batch]]) -> Any:
    """Each rank's gradients, and its number of all-reduces."""
    found, calls, backward_passes = zip(
        *on_ranks(t, _run_backward, answer, model, batches), strict=True
    )
    advice = "Micro-batches save memory only if each is freed by a `backward` of its own."
    mistake = Mistake("no accumulation", advice)
    t.equal("the number of backward passes", backward_passes[0], len(batches[0]), mistake)
    return list(found), calls


def _gradient(model: nn.Module, loss: Callable[[nn.Module], Tensor]) -> dict[str, Any]:
    loss(twin := copy.deepcopy(model)).backward()
    return gradients_of(twin)


def _token_loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def _test_tokens(accumulate: Any, t: Trial) -> None:
    model, batches = nn.Linear(t.width, 5), []
    for rank in range(t.gpus):
        # The ranks get unequal numbers of real tokens. A target of -100 is padding.
        lengths = (t.rows - rank, 1 + rank % 2, 0 if rank else 3)
        targets = [
            torch.randint(5, (2, t.rows)).masked_fill(torch.arange(t.rows) >= n, -100)
            for n in lengths
        ]
        batches.append([(torch.randn(2, t.rows, t.width), y) for y in targets])
    t.now(**{"real tokens by rank": [[int((y >= 0).sum()) for _, y in own] for own in batches]})
    found, _ = _accumulated(t, accumulate, model, batches)
    exact = _gradient(
        model, lambda twin: _token_loss(twin, concatenated([b for own in batches for b in own]))
    )
    by_rank = _gradient(
        model,
        lambda twin: torch.stack([_token_loss(twin, concatenated(own)) for own in batches]).mean(),
    )
    known = {
        Mistake("counts one rank", "The count must be of every rank's tokens."): by_rank,
        Mistake("averaged twice", "DDP divides by the number of ranks. Multiply by it first."): {
            name: value / t.gpus for name, value in exact.items()
        },
    }
    require_on_all(t, found, exact, known)


def _test_quiet(accumulate: Any, t: Trial) -> None:
    micro_batches = t.width - 1  # so that it differs from case to case
    model, batches = small_net(t.width), batches_by_rank(t, micro_batches)
    t.now(**{"micro-batches on each rank": micro_batches})
    found, calls = _accumulated(t, accumulate, model, batches)
    exact = _gradient(
        model, lambda twin: mse(twin, concatenated([b for own in batches for b in own]))
    )
    apart = Mistake("never averaged", "The last forward and backward must be outside `no_sync`.")
    require_on_all(t, list(found), exact, apart=apart)
    if calls[0] > 1:
        advice = "DDP decides in forward whether backward will average. Put both inside `no_sync`."
        t.over("the number of all-reduces", calls[0], 1, Mistake("still averages", advice))


def _run_clip(
    step: Callable[..., Any], model: nn.Module, batches: list[list[Batch]], limits: list[float]
) -> Any:
    wrapped, optimizer = (
        DistributedDataParallel(model.cuda()),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    norms = [float(step(wrapped, optimizer, on_gpu(mine(batches)), limit)) for limit in limits]
    return {**model.state_dict(), "the list of returned norms": torch.tensor(norms)}


def _test_clip(step: Any, t: Trial) -> None:
    model, batches, limits = small_net(t.width), batches_by_rank(t, 3), [0.05, 1000.0]
    t.now("after two steps", max_norm=limits)
    found, norms = on_ranks(t, _run_clip, step, model, batches, limits), []
    for limit in limits:
        model.zero_grad()
        mse(model, concatenated([batch for own in batches for batch in own])).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), limit))
        torch.optim.SGD(model.parameters(), 0.1).step()
    wrong = Mistake(
        "clips a part",
        "The order is: `zero_grad`, every backward, one clipping (which returns the norm), the "
        "step.",
    )
    expected = {**model.state_dict(), "the list of returned norms": torch.stack(norms)}
    require_on_all(t, found, expected, apart=wrong, otherwise=wrong)


def _run_pairs(pair_loss: Callable[..., Any], encoder: nn.Module, a: Tensor, b: Tensor) -> Any:
    wrapped = DistributedDataParallel(encoder.cuda())
    features = wrapped(torch.cat([my_rows(a), my_rows(b)]))
    pair_loss(*features.chunk(2)).backward()
    return gradients_of(encoder)


def _test_pairs(pair_loss: Any, t: Trial) -> None:
    encoder, a, b = nn.Linear(t.width, 4), t.batch(), t.batch()
    t.now(a=a.chunk(t.gpus)[0])

    def loss(queries: Tensor, keys: Tensor) -> Tensor:
        return F.cross_entropy(queries @ keys.T, torch.arange(len(queries)))

    def each_alone(twin: nn.Module) -> Tensor:
        return torch.stack(list(map(loss, twin(a).chunk(t.gpus), twin(b).chunk(t.gpus)))).mean()

    wrong_losses = {
        Mistake("own rows only", "Each row needs the other ranks' rows as rivals too."): each_alone,
        Mistake("gather cuts the gradient", "No gradient comes back through `dist.all_gather`."): (
            lambda twin: loss(twin(a), twin(b).detach())
        ),
    }
    scale = Mistake("averaged twice", "DDP divides by the number of ranks, so this is too small.")
    wrong_losses[scale] = lambda twin: loss(twin(a), twin(b)) / t.gpus
    found = on_ranks(t, _run_pairs, pair_loss, encoder, a, b)
    exact = _gradient(encoder, lambda twin: loss(twin(a), twin(b)))
    advice = "Does your backward add up over the ranks? And which column is row `i`'s partner?"
    known = {mistake: _gradient(encoder, each) for mistake, each in wrong_losses.items()}
    require_on_all(t, found, exact, known, otherwise=Mistake("wrong gradient", advice))


LESSON = Lesson(
    "14_the_wrong_average",
    "The wrong average",
    "Accumulation or more ranks change the loss",
    (
        rank_exercise(
            "the-wrong-average/tokens",
            "Every token counts once",
            answer="accumulate",
            points=4,
            minutes=12,
            test=_test_tokens,
            hints=(
                "Count the real tokens of all micro-batches first, and all-reduce that count.",
                'Use `reduction="sum"`, and scale it as the formula above says.',
            ),
        ),
        rank_exercise(
            "the-wrong-average/no-sync",
            "Average once",
            answer="accumulate_quietly",
            points=2,
            minutes=6,
            test=_test_quiet,
            hints=(
                "Every micro-batch but the last goes inside `with model.no_sync():`.",
                "The forward has to be inside the block too.",
            ),
        ),
        rank_exercise(
            "the-wrong-average/clip",
            "Clip once",
            answer="clipped_step",
            points=2,
            minutes=5,
            test=_test_clip,
            hints=("When is `.grad` the whole gradient?", "One line is indented too far."),
        ),
        rank_exercise(
            "the-wrong-average/contrastive",
            "A gather with a gradient",
            answer="pair_loss",
            points=4,
            minutes=15,
            test=_test_pairs,
            hints=(
                "Write a Function like `Double`. Its forward gathers and joins the ranks' rows.",
                "Its backward gets a gradient for all rows. Every rank has one, so all-reduce a "
                "copy, "
                "and return this rank's rows of it.",
                "This rank's row `i` is row `rank * len(a) + i` of the gathered tensor.",
            ),
        ),
    ),
)
