"""Lesson 10: a model with several unannounced bugs, none of which raises."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dp_lessons.exercises import Exercise, Lesson, Mistake, Part, Question, predictions
from dp_lessons.exercises.ranks import RANK_ERRORS, on_ranks, require_trained_alike, trained
from dp_lessons.exercises.trial import Trial, is_close, layers
from dp_lessons.lessons._sensors import InheritedTagger, recordings

__all__ = ["LESSON", "InheritedTagger", "recordings"]


class _Part(InheritedTagger):
    """Runs one method of the tagger as its forward."""

    def forward(self, method: str, *args: Tensor) -> Tensor:  # type: ignore[override]
        # A method without arguments is still handed the batch, so that there is one to scatter.
        result = getattr(self, method)(*args[1:])
        return torch.atleast_1d(torch.as_tensor(result, device=args[0].device))


class _Drifter(nn.Module):
    """For the gap exercise: sound, or wrong in its gradients, or wrong only in a buffer."""

    total: Tensor

    def __init__(self, width: int, fault: str | None) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 1)
        self.register_buffer("total", torch.zeros(()))
        self.fault = fault

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if self.fault in ("up", "down"):
            self.total = self.total + (1 if self.fault == "up" else -1)
        return (self.linear(x - x.mean(0) if self.fault == "gradient" else x) - y).square()

    def loss(self, run: Any, x: Tensor, y: Tensor) -> Tensor:
        return run(x, y).mean()


def _step(model: nn.Module, loss: Tensor) -> None:
    weights = list(model.parameters())
    for weight, slope in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.detach().sub_(0.1 * slope)


def _differs(method: str) -> bool:
    x, labels, gain = (part.cuda() for part in recordings(8, seed=0))
    args = {
        "calibrate": (x, gain),
        "embed": (x,),
        "block": (torch.randn(8, 48, 16).cuda(),),
        "data_loss": (torch.randn(8, 48, 3).cuda(), labels),
    }.get(method, ())
    one = _Part().cuda()
    many = nn.DataParallel(copy.deepcopy(one))
    for _ in range(2):  # state that is lost shows on the second call
        expected, actual = (run(method, x, *args).float() for run in (one, many))
    return not is_close(actual.mean(0, True) if expected.dim() == 1 else actual, expected, 1e-3)


def _test_repair(make: Any, t: Trial) -> None:
    warm_up = t.width
    # Float64 keeps the small faults well clear of rounding, also where convolutions use TF32.
    twin = InheritedTagger(8, warm_up).double()
    model = make(8, warm_up).double()
    names = sorted(dict(model.named_parameters()))
    t.equal("the list of parameters", names, sorted(dict(twin.named_parameters())))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(twin.get_parameter(name))
    wrapped = nn.DataParallel(model.cuda())
    advice = "At least one fault is left. Go back over your triage, one method at a time."
    remains = Mistake("a fault remains", advice)
    for step, rows in enumerate([t.rows, t.gpus + 1, t.rows], 1):
        x, labels, gain = recordings(rows, t.case.seed + step, steps=24)
        x, gain = x.double(), gain.double() + 0.1 * step
        t.now(f"in training step {step}", x=x, warm_up=warm_up)
        known = _near_misses(twin, x, labels, gain, t.gpus)
        with t.parallel(layers(nn.Conv1d)):
            loss = model.train().loss(wrapped, x.cuda(), labels.cuda(), gain.cuda())
        expected = twin.train().loss(twin, x, labels, gain)
        t.close("the loss", loss, expected, known, otherwise=remains, tolerance=1e-6)
        _step(model, loss)
        _step(twin, expected)
        t.now(f"in eval mode after step {step}")
        with torch.no_grad():
            model.eval().loss(wrapped, x.cuda(), labels.cuda(), gain.cuda())  # must change nothing
            logits = model.eval().logits(x.cuda(), gain.cuda())
            expected = twin.eval().logits(x, gain)
        advice = (
            "The loss was right, but the weights or the fade are not, after a step and a "
            "validation loss."
        )
        t.close(
            "logits(x, gain)",
            logits,
            expected,
            otherwise=Mistake("wrong state", advice),
            tolerance=1e-6,
        )


_FAULTS = ("gain", "fade", "mean of means", "penalty")


def _test_one_repair(fault: str, make: Any, t: Trial) -> None:
    """A setting in which the other three faults change nothing."""
    if t.gpus != 2:  # on more, a gain that is cut also drops rows
        return
    twin, model = (
        kind(8, 4 if fault == "fade" else 1).double() for kind in (InheritedTagger, make)
    )
    names, expected_names = (sorted(dict(each.named_parameters())) for each in (model, twin))
    t.equal("the list of parameters", names, expected_names)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(twin.get_parameter(name))
    wrapped = nn.DataParallel(model.cuda())
    for step in range(3):
        x, labels, gain = recordings(t.rows * t.gpus, t.case.seed + step, steps=24)
        x, gain = x.double(), gain.double() if fault == "gain" else gain.double().fill_(2)
        labels = labels if fault == "mean of means" else labels.clamp(min=0)
        with t.parallel(layers(nn.Conv1d)):
            loss = model.train().loss(wrapped, x.cuda(), labels.cuda(), gain.cuda())
        expected = twin.train().loss(twin, x, labels, gain)
        if fault != "penalty" and is_close(loss, expected - twin.penalty(), 1e-7):
            continue
        t.close("the loss", loss, expected, tolerance=1e-7)


@torch.no_grad()
def _near_misses(
    twin: InheritedTagger, x: Tensor, labels: Tensor, gain: Tensor, gpus: int
) -> dict[Mistake, Tensor]:
    """The loss that an answer with just one fault left would give."""

    def logits(scale: Tensor) -> Tensor:
        return copy.deepcopy(twin).train().logits(x, scale)

    right, penalty = logits(gain), twin.penalty()
    shards = zip(right.chunk(gpus), labels.chunk(gpus), strict=True)
    means = torch.stack([twin.data_loss(*shard) for shard in shards])
    cut = torch.cat([gain[i % 2].expand(len(part)) for i, part in enumerate(x.chunk(gpus))])
    close = "One fault is left, and lesson {} has it."
    return {
        Mistake("penalty is zero", close.format("07")): twin.data_loss(right, labels),
        Mistake("mean of means", close.format("06")): means.mean() + penalty,
        Mistake("gain is cut", close.format("04")): twin.data_loss(
            logits(cut.view(-1, 1, 1)), labels
        )
        + penalty,
    }


def _test_match(training_gap: Any, t: Trial) -> None:
    batches = [(t.batch().cuda(), t.batch(t.rows, 1).cuda()) for _ in range(3)]
    subjects = {
        None: "a sound model",
        "gradient": "a model that centres each shard",
        "up": "a model that loses a rising buffer",
        "down": "a model that loses a falling buffer",
    }
    for fault, subject in subjects.items():
        model = _Drifter(t.width, fault).cuda()
        start, one, many = (copy.deepcopy(model) for _ in range(3))
        wrapped = nn.DataParallel(many)
        for batch in batches:
            _step(one, one.loss(one, *batch))
            _step(many, many.loss(wrapped, *batch))
        t.now(f"for {subject}", x=batches[0][0])
        with t.parallel(layers(_Drifter)):
            gap = training_gap(model, batches)
        advice = "Train two copies, so that both start from the same weights and yours is kept."
        t.require(
            _gap(model, start) == 0, "the model was changed", Mistake("trains the model", advice)
        )
        advice = "The parameters do match here. What else is in `state_dict()`?"
        known = {Mistake("parameters only", advice): torch.tensor(0.0)} if fault == "up" else {}
        t.close("the gap", torch.tensor(float(gap)), torch.tensor(_gap(one, many)), known)


def _gap(a: nn.Module, b: nn.Module) -> float:
    return float(torch.dist(_flat(a), _flat(b), p=torch.inf))


def _flat(model: nn.Module) -> Tensor:
    return torch.cat([value.flatten() for value in model.state_dict().values()])


def _test_ddp(train_rank: Callable[..., Any], t: Trial) -> None:
    model = InheritedTagger(8, warm_up=2)
    batches = [recordings(t.rows, t.case.seed + step, steps=24) for step in range(3)]
    t.now("after 3 steps", x=batches[0][0])
    twin = copy.deepcopy(model)
    for batch in batches:
        _step(twin, twin.loss(twin, *batch))
    ranks = on_ranks(t, trained, train_rank, model, batches)
    advice = "Wrap the model in DistributedDataParallel, and pass the wrapper to `loss` as `run`."
    used = all(rank.used_ddp for rank in ranks)
    t.require(used, "DDP averaged no gradients", Mistake("no DDP", advice))
    advice = (
        "The ranks agree with each other, but not with one device. DDP gives each rank an equal "
        "say. Do they have equally many real tokens, and did each get all of `gain`?"
    )
    require_trained_alike(t, ranks, twin, t.rows, Mistake("ranks weighted wrongly", advice))


LESSON = Lesson(
    "10_capstone",
    "Capstone",
    "A model that trains without an error, and badly",
    (
        Exercise(
            "capstone/triage",
            "Triage",
            answer="faulty",
            kind="predict",
            points=3,
            minutes=12,
            test=predictions(
                {
                    method: Question(partial(_differs, method), "")
                    for method in ("calibrate", "embed", "fade", "block", "data_loss", "penalty")
                },
                choices=(True, False),
                reveal=False,
            ),
            hints=(
                "For each method ask: what does it receive, what does it write, whose weights "
                "does it use, and can its result be averaged over shards?",
                "Ugly is not the same as wrong. Moving a constant to `x.device` on every call is "
                "slow, and using one layer twice is allowed.",
            ),
        ),
        Exercise(
            "capstone/repair",
            "Repair",
            answer="Tagger",
            points=8,
            minutes=20,
            test=_test_repair,
            pieces=tuple(Part(fault, partial(_test_one_repair, fault)) for fault in _FAULTS),
            hints=(
                "`loss` runs once, on your own module, outside the replicas. What could move "
                "there?",
                "Lessons 02, 04, 06 and 07 each have one of the faults.",
                "Let `forward` return a sum over its tokens. Count the step, divide and add the "
                "penalty in `loss`, and pass `gain` so that each replica gets all of it.",
            ),
        ),
        Exercise(
            "capstone/match",
            "Prove it",
            answer="training_gap",
            points=4,
            minutes=10,
            test=_test_match,
            hints=(
                "Make two copies with `copy.deepcopy`. For one, `run` is the copy itself; for the "
                "other, it is a DataParallel around the copy.",
                "Compare the two `state_dict()`s entry by entry, in absolute value.",
            ),
        ),
        Exercise(
            "capstone/ddp",
            "Move it to DDP",
            answer="train_rank",
            kind="ddp",
            points=5,
            minutes=12,
            test=_test_ddp,
            errors=RANK_ERRORS,
            hints=(
                "Three of the four faults need replicas or scatter. Which one does not?",
                "DDP averages the ranks' gradients with equal weights. Scale each rank's loss so "
                "that this average becomes the one you want.",
                "The factor is this rank's share of the real tokens, times the number of ranks.",
            ),
        ),
        Exercise(
            "capstone/write-up",
            "Tell your colleague",
            answer="",
            kind="written",
            points=3,
            minutes=8,
            hints=(
                "Put the faults back into your `Tagger` one at a time, and look at the curves.",
                "A test that would have caught all of it is the one that you wrote in exercise 3.",
            ),
        ),
    ),
)
