"""Lesson 06: gather concatenates tensors, and that is all it can do."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dp_lessons.exercises import Exercise, Lesson, Mistake, Question, predictions, raises
from dp_lessons.exercises.trial import NOT_PARALLEL, Trial, layers
from dp_lessons.introspect.values import tensors_in


class Returns(nn.Module):
    """Returns whatever `make` makes of its shard."""

    def __init__(self, make: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.make = make

    def forward(self, x: Tensor) -> Any:
        return self.make(x)


@dataclass
class _Boxed:
    value: Tensor


NOT_A_CONTAINER = Mistake(
    "gather cannot open it",
    "Gather can rebuild tuples, named tuples, lists and dicts, and the leaves must be tensors.",
)


def _gathered(make: Callable[[Tensor], Any]) -> Any:
    run = partial(nn.DataParallel(Returns(make)), torch.ones(6, 3).cuda())
    return "raises" if raises(run) else tuple(run().shape)


def _test_mean_loss(mean_loss: Any, t: Trial) -> None:
    classes, steps = 11, 6
    for empty_shard in (False, True):
        twin = nn.Linear(t.width, classes)
        model = copy.deepcopy(twin).cuda()
        x, target = t.batch(t.rows, steps, t.width), torch.randint(classes, (t.rows, steps))
        lengths = torch.linspace(steps, 1, t.rows).long()
        target[torch.arange(steps) >= lengths[:, None]] = -100
        if empty_shard:
            target[-min(len(x.chunk(t.gpus)[-1]), t.rows - 1) :] = -100
        t.now("when a shard is all padding" if empty_shard else "", x=x)
        with t.parallel(layers(nn.Linear)):
            loss = mean_loss(model, x.cuda(), target.cuda())

        tokens = F.cross_entropy(twin(x).transpose(1, 2), target, reduction="none")
        shards = list(zip(tokens.chunk(t.gpus), (target >= 0).chunk(t.gpus), strict=True))
        means = torch.stack([part.sum() / real.sum() for part, real in shards])
        share = torch.tensor([len(part) / t.rows for part, _ in shards])
        advice = "A shard's mean should count by its real tokens: not equally, and not by rows."
        known = {
            Mistake("mean of means", advice): means.mean(),
            Mistake("weighted by rows", advice): share @ means,
            Mistake("counts padding", "Divide by the number of real tokens."): tokens.mean(),
        }
        advice = "The mean of no tokens is NaN, and so is 0 times NaN. A sum of none is just 0."
        nan = isinstance(loss, Tensor) and bool(loss.isnan().any())
        t.require(not nan, "the loss was NaN", Mistake("NaN from an empty shard", advice))
        expected = tokens.sum() / (target >= 0).sum()
        t.close("the loss", loss, expected, known)
        t.gradients(loss, dict(model.named_parameters()), expected, dict(twin.named_parameters()))
    t.now()
    largest = max((part.numel() for part in tensors_in(t.watch.gathered)), default=0)
    advice = "The number is right, but every logit went to GPU 0 to get it."
    t.require(
        largest <= target.numel(), "the logits were gathered", Mistake("gathers the logits", advice)
    )


def _test_containers(make: Any, t: Trial) -> None:
    model, x = make(t.width), t.batch()
    t.now(x=x)
    logits = model.linear(x)
    out = t.call(model, x)
    advice = "It gathers, but callers write `out.logits`. Which container has named fields?"
    for name, expected in [
        ("logits", logits),
        ("label", logits.argmax(1)),
        ("confidence", logits.softmax(1).amax(1)),
    ]:
        t.require(
            hasattr(out, name), f"there was no out.{name}", Mistake("no named fields", advice)
        )
        t.close(f"out.{name}", getattr(out, name), expected)
    t.require(out.logits.requires_grad, "out.logits had no gradient")


def _test_padding(make: Any, t: Trial) -> None:
    steps = t.width + 4
    model, x = make(t.width), t.batch(t.rows, steps, t.width)
    lengths = torch.linspace(steps - 1, 1, t.rows).long()
    lengths[:2] = lengths[:2].flip(0)
    t.now(x=x, lengths=lengths.tolist())
    rows = [model.gru(row[None, :n])[0][0] for row, n in zip(x, lengths.tolist(), strict=True)]
    expected = torch.stack([F.pad(row, (0, 0, 0, steps - len(row))) for row in rows])
    advice = "Without packing, the backward direction reads the padding before the data."
    unpacked = model.gru(x)[0]
    masked = unpacked * (torch.arange(steps) < lengths[:, None])[..., None]
    known = {
        Mistake("reads the padding", advice): unpacked,
        Mistake("masks afterwards", advice): masked,
    }
    out = t.call(model, x, lengths)
    t.close("the output", out, expected, known, tolerance=5e-3)  # cuDNN may use TF32
    t.require(out.requires_grad, "the output had no gradient")


def _test_contrastive(contrastive_loss: Any, t: Trial) -> None:
    twin = nn.Linear(t.width, 4)
    encoder = copy.deepcopy(twin).cuda()
    a = t.batch()
    b = a + 0.3 * torch.randn_like(a)
    t.now(a=a)
    with t.parallel(layers(nn.Linear)):
        loss = contrastive_loss(encoder, a.cuda(), b.cuda())

    shared = sum(len(run.output) for run in t.watch.runs if isinstance(run.module, nn.Linear))
    t.require(
        t.gpus == 1 or shared >= 2 * t.rows, "some rows were encoded on one GPU", NOT_PARALLEL
    )

    def by_formula(a: Tensor, b: Tensor) -> Tensor:
        return -(twin(a) @ twin(b).T).log_softmax(1).diagonal()

    local = [by_formula(*pair) for pair in zip(a.chunk(t.gpus), b.chunk(t.gpus), strict=True)]
    advice = "No way of averaging helps: each row was compared with its own shard's rows only."
    expected = by_formula(a, b).mean()
    known = {Mistake("negatives from one shard", advice): torch.cat(local).mean()}
    t.close("the loss", loss, expected, known)
    t.gradients(loss, dict(encoder.named_parameters()), expected, dict(twin.named_parameters()))


_CONCATENATES = "Work out what one replica returns for its 3 rows, then join two along dimension 0."

LESSON = Lesson(
    "06_gather",
    "Gather",
    "The loss is a vector, or slightly wrong; outputs cannot be joined",
    (
        Exercise(
            "gather/outputs",
            "Predict what comes back",
            answer="gathered",
            kind="predict",
            points=1,
            minutes=4,
            test=predictions(
                {
                    key: Question(partial(_gathered, make), nudge)
                    for key, make, nudge in [
                        ("x.sum()", lambda x: x.sum(), "Each replica's scalar becomes one entry."),
                        ("x.sum(0)", lambda x: x.sum(0), _CONCATENATES),
                        ("x @ x.T", lambda x: x @ x.T, _CONCATENATES),
                        ("x.sum().item()", lambda x: x.sum().item(), NOT_A_CONTAINER.advice),
                        ("x.cpu()", lambda x: x.cpu(), "Gather takes tensors that are on GPUs."),
                        ("a dataclass holding x", _Boxed, NOT_A_CONTAINER.advice),
                    ]
                }
            ),
            hints=(_CONCATENATES, "Gather knows GPU tensors, `None`, tuples, lists and dicts."),
        ),
        Exercise(
            "gather/mean-loss",
            "The mean of the whole batch",
            answer="mean_loss",
            points=3,
            minutes=10,
            test=_test_mean_loss,
            hints=(
                "Sums add up across shards, and so do counts. Means do not.",
                '`F.cross_entropy` takes `reduction="sum"`. The real tokens are `target != -100`.',
            ),
        ),
        Exercise(
            "gather/containers",
            "An output that can be gathered",
            answer="Classifier",
            points=2,
            minutes=6,
            test=_test_containers,
            errors={
                "not iterable": NOT_A_CONTAINER,
                "CPU tensors": Mistake(
                    "CPU output", "Gather takes GPU tensors only. Callers can move them afterwards."
                ),
            },
            hints=(
                "There are three separate problems: the container, and two of its fields.",
                "`typing.NamedTuple` is declared just like a dataclass.",
            ),
        ),
        Exercise(
            "gather/padding",
            "Sequences of different lengths",
            answer="SequenceEncoder",
            points=3,
            minutes=8,
            test=_test_padding,
            errors={
                "'lengths' argument": Mistake(
                    "lengths on the GPU",
                    "Scatter moves every tensor to a GPU, wherever the caller left it.",
                ),
                "invalid shape": Mistake(
                    "pads to the shard",
                    "Each replica padded to its own longest sequence. What length do all agree on?",
                ),
            },
            hints=(
                "Two errors wait here, one behind the other. The first is about `lengths`.",
                "Look for `total_length` in `help(pad_packed_sequence)`.",
            ),
        ),
        Exercise(
            "gather/contrastive",
            "A loss that needs everyone",
            answer="contrastive_loss",
            points=3,
            minutes=6,
            test=_test_contrastive,
            hints=(
                "Which part of the computation treats each row on its own, and which part does "
                "not?",
                "Gather is differentiable: whatever you compute after it trains the encoder too.",
            ),
        ),
    ),
)
